"""Faults that users of RGB-D nodes report, through the running node."""

import os
import signal
import sys

import numpy as np
import pytest
from scenes import create_box_scene, downsample_image

pytest.importorskip("rclpy")

from ros_harness import NODE_COMMAND, FakeCamera, get_diagnostic_values, get_pixels, get_points
from rosgraph_msgs.msg import Clock

from hcgnet_ros.messages.fields import encode_depth, encode_header, get_stamp_ns
from hcgnet_ros.models.weights import find_weights
from hcgnet_ros.offline.sample_scene import create_sample_rig

COLOR, GROUND_TRUTH = create_box_scene()
RIG = create_sample_rig(320, 240, registered=True)
DEPTH = downsample_image(GROUND_TRUTH, 4)


@pytest.fixture
def camera():
    return FakeCamera(COLOR, DEPTH, RIG)


def create_wall_camera(meters, width=320, height=240):
    rig = create_sample_rig(width, height, registered=True)
    return FakeCamera(np.zeros((height, width, 3), np.uint8), np.full(rig.depth.shape, meters, np.float32), rig)


def assert_depth_matches(harness, camera):
    depth = get_pixels(harness.wait_for_outputs(camera)["depth/image_rect"])
    assert np.isclose(depth, GROUND_TRUTH, rtol=1e-3).mean() > 0.99


def test_stalled_subscriber_blocks_no_other(harness):
    subscriber_code = (
        "import rclpy, sensor_msgs.msg as m; rclpy.init(); node = rclpy.create_node('stalls');"
        "node.create_subscription(m.PointCloud2, '/depth_sr/points', lambda _: print('got one', flush=True), 5);"
        "rclpy.spin(node)"
    )
    harness.start_node()
    stalled = harness.start_process([sys.executable, "-c", subscriber_code], signal.SIGINT)
    camera = create_wall_camera(2, 640, 480)
    harness.subscribe_outputs("points")
    harness.wait_until(lambda: "got one" in stalled.log and harness.received["points"], camera)
    stalled.process.send_signal(signal.SIGSTOP)
    harness.callback(stalled.process.send_signal, signal.SIGCONT)
    clouds = harness.received["points"]
    for _ in range(30):  # More than the shared-memory segment holds
        clouds.clear()
        camera.publish_frame(harness)
        harness.wait_until(lambda: clouds)
        assert get_points(clouds[0])[240, 320, 2] == pytest.approx(2)


def test_full_hd_cloud_with_field_checks_and_stride(harness):
    harness.start_process(
        [*NODE_COMMAND, "--ros-args", "-p", "cloud_stride:=1"], env=os.environ | {"ROS_PYTHON_CHECK_FIELDS": "1"}
    )
    harness.subscribe_outputs("points")
    camera = create_wall_camera(2, 1920, 1080)
    assert get_points(harness.wait_for_outputs(camera)["points"]).shape == (1080, 1920, 4)
    assert harness.set_parameter("cloud_stride", 8).successful
    cloud = get_points(harness.wait_for_outputs(camera)["points"])
    np.testing.assert_allclose(
        cloud[..., :3],
        2 * create_sample_rig(1920, 1080).color.compute_pinhole_rays()[:, ::8, ::8].transpose(1, 2, 0),
        atol=1e-4,
    )


@pytest.mark.parametrize("with_clock", [False, True])
def test_output_resumes_when_bag_loops(harness, camera, with_clock):
    harness.start_node(f"use_sim_time:={with_clock}")
    harness.subscribe_outputs("depth/image_rect")
    harness.wait_for_outputs(camera)
    received = harness.received["depth/image_rect"]
    for stamp_ns in [10**9, 11 * 10**8, 12 * 10**8] * 3:
        received.clear()
        if with_clock:
            harness.publish("/clock", Clock, {"clock": encode_header(stamp_ns, "")["stamp"]})
        camera.publish_frame(harness, stamp_ns)
        harness.wait_until(lambda stamp_ns=stamp_ns: stamp_ns in map(get_stamp_ns, received))


def test_node_pairs_nearest_stamps(harness):
    harness.start_node("sync_tolerance:=0.15")  # Wider than the 0.1 s between frames
    harness.subscribe_outputs("depth/image_rect")
    near = create_wall_camera(1)
    far = create_wall_camera(2)
    harness.wait_for_outputs(near)
    for offset_ns in (10**6, 15 * 10**6, -15 * 10**6):
        near.depth_offset_ns = far.depth_offset_ns = offset_ns
        near.omitted = {"color"}
        near.publish_frame(harness)
        near.omitted = set()
        for camera, meters in ((far, 2), (near, 1)):
            camera.publish_frame(harness)
            harness.wait_until(
                lambda camera=camera: get_stamp_ns(harness.received["depth/image_rect"][-1]) == camera.sent_stamps[-1]
            )
            np.testing.assert_allclose(get_pixels(harness.received["depth/image_rect"][-1]), meters, rtol=1e-4)


def test_node_recovers_from_late_camera_info_and_invalid_transform(harness):
    node = harness.start_node()
    statuses = harness.subscribe_diagnostics()
    camera = create_wall_camera(2)
    harness.subscribe_outputs("depth/image_rect")
    camera.frames = ("optical", "tof")
    camera.omitted = {"depth_info"}
    harness.wait_until(lambda: "no camera info on /depth/camera_info" in node.log, camera)
    camera.omitted = set()
    for translation, quaternion, expected_message in [
        ((0.0, 0.0, 0.0), (0.0, 0.0, 0.0, 0.0), "the transform of 'tof' is invalid"),
        ((32.0, 0.0, 0.0), (0.0, 0.0, 0.0, 1.0), "32 m apart: is it millimet"),
    ]:
        harness.publish_transforms(("optical", "tof", translation, quaternion))
        harness.wait_until(lambda expected_message=expected_message: expected_message in node.log, camera)
    harness.wait_until(lambda: int(get_diagnostic_values(statuses).get("skipped", 0)) > 5, camera)
    assert node.log.count("is it millimet") == 1
    assert not harness.received["depth/image_rect"]

    def get_center_depth():
        return get_pixels(harness.wait_for_outputs(camera)["depth/image_rect"])[120, 160]

    for z_offset in (0.1, 0.1, 0.2):
        harness.publish_transforms(("optical", "tof", (0.0, 0.0, z_offset), (0.0, 0.0, 0.0, 1.0)))
        harness.wait_until(lambda z_offset=z_offset: abs(get_center_depth() - 2 - z_offset) < 1e-3)


def test_outputs_match_camera_info_while_resolution_and_weights_change(harness):
    harness.start_node()
    harness.subscribe_outputs("depth/image_rect", "depth/camera_info", qos=100)
    modes = [
        (create_wall_camera(1), 320, 262.4),
        (create_wall_camera(2, 640, 360), 640, 524.8),
        (create_wall_camera(3), 320, 400),
        (create_wall_camera(4, 160, 120), 160, 262.4),
    ]
    for info in (modes[2][0].color_info, modes[2][0].depth_info):  # Zoomed: the same size with other intrinsics
        info["k"][[0, 4]] *= 400 / 262.4
    modes[2][0].infos_last = True
    roi = {"x_offset": 80, "y_offset": 60, "width": 160, "height": 120, "do_rectify": False}
    modes[3][0].color_info = modes[0][0].color_info | {"roi": roi}
    modes[3][0].depth_info = modes[3][0].color_info | {"binning_x": 4, "binning_y": 4}
    for weights in ("sensor", str(find_weights("sensor")[0]), "benchmark"):
        for camera, _, _ in modes:
            harness.wait_for_outputs(camera)
            harness.wait_for_outputs(camera)
        assert harness.set_parameter("weights", weights, modes[0][0]).successful

    infos = {get_stamp_ns(message): message for message in harness.received["depth/camera_info"]}
    images = [message for message in harness.received["depth/image_rect"] if get_stamp_ns(message) in infos]
    for image in images:
        [index] = (index for index, mode in enumerate(modes) if get_stamp_ns(image) in mode[0].sent_stamps)
        info = infos[get_stamp_ns(image)]
        (_, width, focal) = modes[index]
        assert (image.width, image.height, info.width, info.k[0]) == (width, info.height, width, pytest.approx(focal))
        np.testing.assert_allclose(get_pixels(image), index + 1, rtol=1e-3)
    assert len(images) >= 24


def test_node_follows_publisher_qos_after_restart(harness, camera):
    from rclpy.qos import qos_profile_sensor_data

    harness.start_node()
    harness.subscribe_outputs("depth/image_rect")
    assert_depth_matches(harness, camera)
    harness.destroy_publishers()
    camera.qos = qos_profile_sensor_data
    assert_depth_matches(harness, camera)


def test_slow_network_processes_latest_frame_and_counts_drops(harness, camera):
    node = harness.start_faulty_node({"hcgnet_ros.ros.diagnostics._STALL_TIMEOUT_S": 2.0})
    statuses = harness.subscribe_diagnostics()
    harness.subscribe_outputs("depth/image_rect")
    harness.wait_for_outputs(camera)
    with harness.inject_fault("hang"):
        harness.wait_until(lambda: "hanging" in node.log, camera)
        hang_index = len(camera.sent_stamps)
        harness.wait_until(lambda: int(get_diagnostic_values(statuses).get("dropped", 0)) >= 10, camera)
        harness.wait_until(lambda: "one frame has taken" in statuses[-1].message)
        assert statuses[-1].level == statuses[-1].ERROR
    harness.wait_until(lambda: get_stamp_ns(harness.received["depth/image_rect"][-1]) == camera.sent_stamps[-1])
    assert not set(map(get_stamp_ns, harness.received["depth/image_rect"])) & set(camera.sent_stamps[hang_index:-1])


def test_node_handles_padded_invalid_and_malformed_depth(harness, camera):
    node = harness.start_node()
    harness.subscribe_outputs("depth/image_rect")
    valid = camera.depth
    padded = np.pad((DEPTH * 1000).astype(">u2").view(np.uint8), ((0, 0), (0, 3)))
    camera.depth = valid | {"data": padded.tobytes(), "step": 163, "is_bigendian": 1}
    assert_depth_matches(harness, camera)
    for fields in (
        *(encode_depth(np.full_like(DEPTH, value), "32FC1") for value in (np.nan, np.inf, -1)),
        valid | {"data": b"\xff" * DEPTH.size * 2},
    ):
        camera.depth = fields
        assert np.isnan(get_pixels(harness.wait_for_outputs(camera)["depth/image_rect"])).all()
    for fields, expected_message in [
        (valid | {"width": 0}, "is empty"),
        (dict(camera.color), "topics swapped"),
        (valid | {"width": 50000, "height": 50000, "step": 100000}, "too large at 50000x50000"),
    ]:
        camera.depth = fields
        harness.wait_until(lambda expected_message=expected_message: expected_message in node.log, camera)
        camera.depth = valid
        assert_depth_matches(harness, camera)


@pytest.mark.parametrize(
    ("fault", "expected_message"), [("memory", "out of memory: "), ("shape bug", "unexpected error: RuntimeError")]
)
def test_node_reports_transient_failure_and_recovers(harness, camera, fault, expected_message):
    node = harness.start_faulty_node()
    statuses = harness.subscribe_diagnostics()
    harness.subscribe_outputs("depth/image_rect")
    harness.wait_until(lambda: harness.received["depth/image_rect"] and statuses, camera)
    with harness.inject_fault(fault):
        harness.wait_until(lambda: "A frame failed" in node.log, camera)
    harness.wait_until(lambda: statuses[-1].level == statuses[-1].ERROR)
    assert expected_message in statuses[-1].message
    assert_depth_matches(harness, camera)
    assert ("in upsample_with_fault" in node.log) == (fault == "shape bug")  # The stack trace


@pytest.mark.parametrize("fault", ["device", "key bug"])
def test_persistent_failure_exits_with_error(harness, camera, fault):
    node = harness.start_faulty_node({"hcgnet_ros.ros.depth_sr._MAX_CONSECUTIVE_FAILURES": 5})
    harness.subscribe_outputs("depth/image_rect")
    with harness.inject_fault(fault):
        harness.wait_until(lambda: node.process.poll() is not None, camera)
    assert node.process.returncode == 1
    assert "The worker thread failed" in node.log


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_signal_exits_during_endless_frame(harness, camera, number):
    node = harness.start_faulty_node(new_interpreter=True)
    harness.subscribe_outputs("depth/image_rect")
    with harness.inject_fault("busy loop"):
        harness.wait_until(lambda: "hanging" in node.log, camera)
        assert node.stop(number) == 0
    assert "Traceback" not in node.log


def test_parameter_file_with_bom_crlf_and_mixed_list(harness, tmp_path):
    lines = [
        "\ufeff/**:",
        "  ros__parameters:",
        "    max_depth: 9  # métres",
        "    depth_to_color: [0, 0, 1e-1, 0, 0, 0, 1]",
    ]
    (tmp_path / "my file.yaml").write_bytes("\r\n".join(lines).encode())
    harness.launch_node(
        params_file=str(tmp_path / "my file.yaml"), color_topic="color/image", depth_topic="depth/image"
    )
    harness.subscribe_outputs("depth/image_rect")
    camera = create_wall_camera(2)
    camera.frames = ("optical", "tof")
    assert get_pixels(harness.wait_for_outputs(camera)["depth/image_rect"])[120, 160] == pytest.approx(2.1, abs=1e-3)


def test_invalid_parameter_file_is_named(harness, tmp_path):
    (tmp_path / "flat.yaml").write_text("scale: 4\n")
    node = harness.fork_node(["--params-file", str(tmp_path / "flat.yaml")])
    assert node.process.wait(60) == 1
    assert "flat.yaml" in node.log
    assert "Traceback" not in node.log


def test_intermittent_obstacle_failures_do_not_exit(harness, camera):
    node = harness.start_faulty_node({"hcgnet_ros.ros.depth_sr._MAX_CONSECUTIVE_FAILURES": 2})
    statuses = harness.subscribe_diagnostics()
    harness.subscribe_outputs("obstacles")
    with harness.inject_fault("every second cloud"):
        harness.wait_until(lambda: int(get_diagnostic_values(statuses).get("failed", 0)) > 4, camera)
    assert node.process.poll() is None
