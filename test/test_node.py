"""The running node, over real DDS."""

import os
import re
import signal
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from message_builders import compress_zstd
from scenes import compress_image

pytest.importorskip("rclpy")

from fault_injection_node import install_stub_compiler
from rcl_interfaces.srv import DescribeParameters, GetParameters, SetParameters
from rclpy.parameter import Parameter
from rclpy.qos import qos_profile_sensor_data
from ros_harness import NODE_COMMAND, TIMEOUT_S, FakeCamera, get_diagnostic_values, get_pixels, get_points

from hcgnet_ros.messages.fields import encode_depth, get_stamp_ns
from hcgnet_ros.models.weights import find_weights
from hcgnet_ros.offline.sample_scene import create_sample_rig, render_sample_frame
from hcgnet_ros.parameters.declarations import PARAMETERS
from hcgnet_ros.parameters.presets import CONFIG_DIRECTORY
from hcgnet_ros.ros.process import configure_shared_memory
from hcgnet_ros.utils.units import convert_to_meters, convert_to_millimeters

WIDTH, HEIGHT = 256, 192
RIG = create_sample_rig(WIDTH, HEIGHT, registered=True)
COLOR, DEPTH = render_sample_frame(RIG)
DEPTH = convert_to_meters(convert_to_millimeters(DEPTH))


@pytest.fixture
def camera():
    return FakeCamera(COLOR, DEPTH, RIG)


@pytest.fixture(scope="module")
def expected(upsampler):
    return upsampler(COLOR, DEPTH)


@pytest.mark.compatibility
def test_outputs_meet_consumer_requirements(harness, camera, expected):
    harness.start_node("device:=cpu")
    harness.subscribe_outputs()
    outputs = harness.wait_for_outputs(camera)
    depth = outputs["depth/image_rect"]
    color = outputs["color/image_rect"]
    cloud = outputs["points"]

    # RTAB-Map and image_transport: one stamp, which is the color's, and one size
    assert get_stamp_ns(depth) in camera.sent_stamps
    assert all(message.header == depth.header and message.header.frame_id == "optical" for message in outputs.values())
    assert {(message.width, message.height) for name, message in outputs.items() if name != "preview"} == {
        (WIDTH, HEIGHT)
    }
    assert (outputs["preview"].encoding, get_pixels(outputs["preview"]).shape) == ("rgb8", (HEIGHT, 3 * WIDTH, 3))
    # REP 118: meters along z, NaN for invalid. nvblox: rgb8
    assert (depth.encoding, color.encoding, outputs["confidence"].encoding) == ("32FC1", "rgb8", "mono8")
    np.testing.assert_array_equal(get_pixels(depth), expected)
    np.testing.assert_array_equal(get_pixels(color), COLOR)
    assert np.median(get_pixels(outputs["confidence"])) > 230
    mask = get_pixels(outputs["mask"])
    assert outputs["mask"].encoding == "mono8"
    assert set(np.unique(mask)) <= {0, 128, 255}
    np.testing.assert_array_equal(mask == 0, np.isnan(expected))
    # RViz projects with P and nvblox with K, and neither reads D, ROI or binning.
    for info in (outputs["depth/camera_info"], outputs["color/camera_info"]):
        np.testing.assert_allclose(info.k, RIG.color.matrix.ravel())
        np.testing.assert_array_equal(info.p.reshape(3, 4), np.c_[info.k.reshape(3, 3), np.zeros(3)])
        assert not any([*info.d, info.binning_x, info.binning_y, info.roi.width, info.roi.height])
    # RViz and Nav2: float32 x, y and z, and exactly width * height * point_step bytes
    assert [(f.name, f.offset, f.datatype) for f in cloud.fields] == [
        ("x", 0, 7),
        ("y", 4, 7),
        ("z", 8, 7),
        ("rgb", 12, 7),
    ]
    assert (len(cloud.data), cloud.point_step, cloud.row_step, cloud.is_dense) == (
        WIDTH * HEIGHT * 16,
        16,
        WIDTH * 16,
        False,
    )
    np.testing.assert_allclose(
        get_points(cloud)[..., :3], (RIG.color.compute_pinhole_rays() * expected).transpose(1, 2, 0), atol=1e-5
    )
    np.testing.assert_array_equal(get_points(cloud).view(np.uint8)[..., 14:11:-1], COLOR)


def test_outputs_pass_exact_time_synchronizer(harness, camera):
    message_filters = pytest.importorskip("message_filters")
    from sensor_msgs.msg import CameraInfo, Image

    harness.start_node()
    topics = {"color/image_rect": Image, "depth/image_rect": Image, "color/camera_info": CameraInfo}
    inputs = [message_filters.Subscriber(harness.node, kind, f"/depth_sr/{topic}") for topic, kind in topics.items()]
    synchronizer = message_filters.TimeSynchronizer(inputs, 10)
    matched = []
    synchronizer.registerCallback(lambda *messages: matched.append(messages))
    color, depth, info = harness.wait_until(lambda: matched, camera)[0]
    assert color.width == depth.width == info.width == WIDTH


def test_outputs_pass_cv_bridge(harness, camera, expected):
    bridge = pytest.importorskip("cv_bridge").CvBridge()
    harness.start_node("device:=cpu")
    harness.subscribe_outputs("depth/image_rect", "color/image_rect")
    outputs = harness.wait_for_outputs(camera)
    np.testing.assert_array_equal(bridge.imgmsg_to_cv2(outputs["depth/image_rect"]), expected)
    np.testing.assert_array_equal(bridge.imgmsg_to_cv2(outputs["color/image_rect"]), COLOR)


def test_best_effort_camera_and_subscriber_get_large_messages(harness):
    harness.start_node()
    harness.subscribe_outputs("points", qos=qos_profile_sensor_data)
    rig = create_sample_rig(640, 480, registered=True)
    camera = FakeCamera(*render_sample_frame(rig), rig, qos=qos_profile_sensor_data)
    for count in range(10):
        harness.wait_until(lambda count=count: len(harness.received["points"]) > count, camera)
    assert len(harness.received["points"][-1].data) == 640 * 480 * 16


def test_qos_overrides_apply(harness, camera):
    harness.start_node(
        "qos_overrides./depth/image.subscription.reliability:=best_effort",
        "qos_overrides./depth_sr/points.publisher.reliability:=best_effort",
    )
    harness.subscribe_outputs("depth/image_rect")
    harness.wait_for_outputs(camera)
    actual = [
        *harness.node.get_subscriptions_info_by_topic("/depth/image"),
        *harness.node.get_subscriptions_info_by_topic("/color/image"),
        *harness.node.get_publishers_info_by_topic("/depth_sr/points"),
    ]
    assert [endpoint.qos_profile.reliability.name for endpoint in actual] == ["BEST_EFFORT", "RELIABLE", "BEST_EFFORT"]


@pytest.mark.parametrize("name", ["FASTRTPS_DEFAULT_PROFILES_FILE", "FASTDDS_DEFAULT_PROFILES_FILE"])
def test_shared_memory_keeps_user_profile(name):
    environment = {name: "user.xml"}
    configure_shared_memory(environment)
    assert environment == {name: "user.xml"}


@pytest.mark.skipif(os.environ.get("ROS_DISTRO") == "humble", reason="Humble has no discovery range")
def test_shared_memory_profile_does_not_widen_discovery(harness):
    def count_discovery_groups():
        return Path("/proc/net/igmp").read_text().count("0100FFEF")  # 239.255.0.1

    initial_count = count_discovery_groups()
    node = harness.start_node()
    harness.wait_until(lambda: "Waiting for" in node.log)
    assert count_discovery_groups() == initial_count


@pytest.mark.compatibility
def test_parameters_change_while_frames_flow(harness, camera, tmp_path):
    node = harness.start_node("scale:=4", "device:=cpu")
    harness.subscribe_outputs("depth/image_rect", "points")
    initial_depth = get_pixels(harness.wait_for_outputs(camera)["depth/image_rect"])

    for name, value, reason in [
        ("scale", 0.5, "at least 0.9"),
        ("scale", 99.0, "16"),
        ("scale", "big", "must be a number"),
        ("weights", "/no/such.safetensors", "/no/such.safetensors"),
        ("depth_encoding", "8UC1", "32FC1 or 16UC1"),
        ("color_transport", "compressed", "read-only"),
    ]:
        result = harness.set_parameter(name, value)
        assert not result.successful
        assert reason in result.reason
    assert (
        harness.call_service(GetParameters, "get_parameters", GetParameters.Request(names=["scale"]))
        .values[0]
        .double_value
        == 4
    )
    np.testing.assert_array_equal(get_pixels(harness.wait_for_outputs(camera)["depth/image_rect"]), initial_depth)

    copy = tmp_path / "my weights.safetensors"
    copy.write_bytes(find_weights("sensor")[0].read_bytes())
    changes = {"scale": 8, "weights": str(copy), "max_depth": 3, "depth_encoding": "16UC1", "max_width": 128}
    for name, value in (changes | {"cloud_organized": False, "cloud_stride": 2}).items():
        assert harness.set_parameter(name, value).successful
    outputs = harness.wait_for_outputs(camera)
    depth = get_pixels(outputs["depth/image_rect"])
    cloud = outputs["points"]
    assert (depth.dtype, depth.shape) == (np.uint16, (96, 128))
    assert 2900 < depth.max() <= 3000
    assert (cloud.height, cloud.width, cloud.is_dense) == (
        1,
        np.count_nonzero(depth.reshape(48, 2, 64, 2).max((1, 3))),
        True,
    )
    assert str(copy) in node.log
    assert "scale 8 discards 2880 of the 3072" in node.log


def test_frames_flow_while_weights_load(harness, camera):
    node = harness.start_faulty_node()
    harness.subscribe_outputs("depth/image_rect")
    harness.wait_for_outputs(camera)
    client = harness.node.create_client(SetParameters, "/depth_sr/set_parameters")
    harness.wait_until(client.service_is_ready)
    with harness.inject_fault("slow disk"):
        future = client.call_async(
            SetParameters.Request(parameters=[Parameter("weights", value="benchmark").to_parameter_msg()])
        )
        harness.wait_until(lambda: "loading" in node.log)
        harness.wait_for_outputs(camera)
        assert not future.done()
    harness.wait_until(future.done)
    assert future.result().results[0].successful
    assert node.log.count("Weights benchmark") == 1


def test_switch_to_compiled_network_keeps_output(harness, camera, expected):
    node = harness.start_node("device:=cpu", environment={"HCGNET_COMPILE": "auto"}, setup=install_stub_compiler)
    harness.subscribe_outputs("depth/image_rect")
    harness.wait_until(lambda: "now runs compiled" in node.log or "stays in eager" in node.log, camera)
    assert "stays in eager" not in node.log
    harness.wait_for_outputs(camera)
    for image in harness.received["depth/image_rect"]:
        np.testing.assert_array_equal(get_pixels(image), expected)


def test_parameters_have_descriptors(harness):
    harness.start_node()
    actual = harness.call_service(
        DescribeParameters, "describe_parameters", DescribeParameters.Request(names=list(PARAMETERS))
    )
    assert [descriptor.description for descriptor in actual.descriptors] == [
        descriptor.description for descriptor in PARAMETERS.values()
    ]
    assert actual.descriptors[0].floating_point_range[0].to_value == 16


def test_invalid_frames_are_logged_and_skipped(harness, camera, expected):
    node = harness.start_node("device:=cpu")
    harness.subscribe_outputs("depth/image_rect")
    for attribute, fault, expected_message in [
        ("depth", {"data": camera.depth["data"][:100]}, "data is too short"),
        ("color", {"encoding": "h264"}, "'h264' is not one of"),
        ("depth", encode_depth(DEPTH * 1000, "32FC1"), "is it millimet"),
        ("depth_info", {"k": np.zeros(9), "p": np.zeros(12)}, "/depth/camera_info: the camera is uncalibrated"),
    ]:
        valid = getattr(camera, attribute)
        setattr(camera, attribute, valid | fault)
        harness.wait_until(lambda expected_message=expected_message: expected_message in node.log, camera)
        setattr(camera, attribute, valid)
        np.testing.assert_array_equal(get_pixels(harness.wait_for_outputs(camera)["depth/image_rect"]), expected)


def test_diagnostics_name_missing_inputs(harness, camera):
    node = harness.start_node("device:=cpu", "use_sim_time:=true")
    statuses = harness.subscribe_diagnostics()
    harness.subscribe_outputs("depth/image_rect")
    harness.wait_until(lambda: "no images on /color/image or /depth/image" in node.log)

    camera.depth_offset_ns = 5 * 10**9
    camera.frames = ("optical", "tof")
    harness.wait_until(lambda: "Set time_offset to -5.000" in node.log, camera)
    assert harness.set_parameter("time_offset", -5).successful
    harness.wait_until(lambda: "from the depth frame 'tof' to the color frame 'optical'" in node.log, camera)
    assert statuses[-1].level == statuses[-1].WARN
    assert not harness.received["depth/image_rect"]
    assert node.log.count("no images on") == 1

    harness.publish_transforms(("optical", "tof", (0.0, 0.0, 0.0), (0.0, 0.0, 0.0, 1.0)))
    harness.wait_until(
        lambda: statuses[-1].message == "Running" and len(harness.received["depth/image_rect"]) > 15, camera
    )
    values = get_diagnostic_values(statuses)
    assert (values["device"], values["stamp_skew_ms"], values["skipped"]) == ("cpu", "5000.0", "0")
    assert values["weights"] == "sensor"
    assert all(float(values[key]) > 0 for key in ("color_rate_hz", "depth_rate_hz", "output_rate_hz", "latency_ms"))


@pytest.mark.compatibility
def test_node_decodes_compressed_transports(harness, camera, expected):
    node = harness.start_node("color_transport:=compressed", "depth_transport:=compressedDepth", "device:=cpu")
    harness.subscribe_outputs("depth/image_rect")
    camera.color = {"format": "rgb8; png compressed bgr8", "data": compress_image(COLOR[..., ::-1])}
    camera.depth = {"format": "16UC1;compressedDepth rvl", "data": bytes(100)}
    harness.wait_until(lambda: "RVL depth is truncated or corrupt" in node.log, camera)
    camera.depth = {
        "format": "16UC1; compressedDepth png",
        "data": struct.pack("<iff", 0, 0, 0) + compress_image(convert_to_millimeters(DEPTH)),
    }
    np.testing.assert_array_equal(get_pixels(harness.wait_for_outputs(camera)["depth/image_rect"]), expected)


@pytest.mark.parametrize(
    ("parameter", "expected_message"),
    [
        ("scale:=-1", "scale must be from 0 to 16, not -1"),
        ("weights:=nope", "'nope' is neither a file nor a shipped name (sensor, benchmark,"),
        ("device:=cuda:99", "device 'cuda:99' is not available"),
    ],
)
def test_invalid_parameter_stops_start_up(harness, parameter, expected_message):
    node = harness.start_node(parameter)
    assert node.process.wait(TIMEOUT_S) == 1
    assert expected_message in node.log
    assert "Traceback" not in node.log


def test_missing_torch_error_names_interpreter(tmp_path):
    (tmp_path / "torch.py").write_text("raise ModuleNotFoundError(name='torch')")
    path = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
    result = subprocess.run(
        NODE_COMMAND, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True, timeout=TIMEOUT_S
    )
    assert result.returncode == 1
    assert f"{sys.executable} cannot import torch" in result.stderr


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.compatibility
def test_signal_exits_cleanly(harness, camera, number):
    node = harness.start_process(NODE_COMMAND)
    harness.subscribe_outputs("points")
    harness.wait_for_outputs(camera)
    camera.publish_frame(harness)
    assert node.stop(number) == 0
    assert not re.search("Traceback|XMLPARSER|deprecated", node.log, re.IGNORECASE)


def test_idle_node_unsubscribes_and_keeps_diagnostics_current(harness, camera):
    overrides = {"hcgnet_ros.ros.depth_sr._PAUSE_DELAY_S": 0.5, "hcgnet_ros.ros.diagnostics.RATE_WINDOW_S": 2.0}
    node = harness.start_node(overrides=overrides)
    statuses = harness.subscribe_diagnostics()

    def is_paused():
        return not harness.node.count_subscribers("/color/image") and not harness.node.count_subscribers("/depth/image")

    harness.wait_until(lambda: statuses and statuses[-1].message.startswith("Idle") and is_paused(), camera)
    status_count = len(statuses)
    harness.wait_until(lambda: len(statuses) > status_count + 2, camera)
    assert statuses[-1].message.startswith("Idle")
    assert float(get_diagnostic_values(statuses)["depth_rate_hz"]) > 0
    assert get_diagnostic_values(statuses)["published"] == "0"
    assert "Upsampling" not in node.log

    harness.wait_until(lambda: "no images on" in statuses[-1].message and not is_paused())
    harness.wait_until(is_paused, camera)
    harness.subscribe_outputs("depth/image_rect")
    assert harness.wait_for_outputs(camera)["depth/image_rect"].width == WIDTH


def test_node_decodes_zstd_transport(harness, camera, expected):
    harness.start_node("color_transport:=zstd", "depth_transport:=zstd", "device:=cpu")
    harness.subscribe_outputs("depth/image_rect")
    camera.color = compress_zstd(camera.color)
    camera.depth = compress_zstd(camera.depth)
    np.testing.assert_array_equal(get_pixels(harness.wait_for_outputs(camera)["depth/image_rect"]), expected)


def test_shared_memory_profile_loads_through_symbolic_link(harness, tmp_path):
    (tmp_path / "config").mkdir()
    (tmp_path / "config/fastdds.xml").symlink_to((CONFIG_DIRECTORY / "fastdds.xml").resolve())
    node = harness.start_node(overrides={"hcgnet_ros.ros.process.CONFIG_DIRECTORY": tmp_path / "config"})
    harness.wait_until(lambda: "Waiting for" in node.log)
    assert all(line.startswith("[INFO]") for line in node.log.splitlines())


def test_unwritable_log_directory_error_names_ros_log_dir(harness, tmp_path):
    (tmp_path / "home").touch()  # A file, since root can write to any directory.
    node = harness.start_node(environment={"HOME": str(tmp_path / "home"), "ROS_HOME": "", "ROS_LOG_DIR": ""})
    assert node.process.wait(TIMEOUT_S) == 1
    assert f"cannot write its log to {tmp_path}/home/.ros/log: Not a directory. Set ROS_LOG_DIR" in node.log
    assert "Traceback" not in node.log
