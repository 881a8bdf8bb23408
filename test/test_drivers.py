"""Unusual behavior of drivers and simulators, through the running node."""

import numpy as np
import pytest
from scenes import create_cluttered_scene

pytest.importorskip("rclpy")

from ros_harness import FakeCamera, get_diagnostic_values, get_pixels
from sensor_msgs.msg import CameraInfo, Image
from tf2_msgs.msg import TFMessage

from hcgnet_ros.calibration.edges import apply_increment
from hcgnet_ros.geometry.camera import Camera, Rig, Transform
from hcgnet_ros.io.calibration import write_rig
from hcgnet_ros.messages.fields import encode_depth, encode_header, encode_transform, get_stamp_ns
from hcgnet_ros.offline.sample_scene import render_objects
from hcgnet_ros.ros.publishing import TRANSIENT_LOCAL_QOS, fill_message

INTRINSICS = Camera.from_focal_length(320, 240, 260)
RIG = Rig(INTRINSICS, INTRINSICS.resize(160, 120), apply_increment(Transform((0.06, 0.0, 0.0)), np.radians([3, 0, 0])))
OBJECTS = create_cluttered_scene(np.random.default_rng(0))
COLOR, GROUND_TRUTH = render_objects(INTRINSICS, Transform(), OBJECTS)
DEPTH = render_objects(RIG.depth, RIG.depth_to_color, OBJECTS)[1]


def assert_depth_matches(harness, camera):
    harness.subscribe_outputs("depth/image_rect")
    assert (
        np.mean(np.abs(get_pixels(harness.wait_for_outputs(camera)["depth/image_rect"]) / GROUND_TRUTH - 1) < 0.02)
        > 0.85
    )


@pytest.mark.parametrize(
    ("preset", "topics"),
    [
        ("gazebo", ("/rgbd_camera/image", "/rgbd_camera/depth_image")),
        ("oak", ("/oak/rgb/image_raw", "/oak/stereo/image_raw")),
        ("realsense_d405", ("/camera/camera/color/image_rect_raw", "/camera/camera/depth/image_rect_raw")),
        ("xtion", ("/camera/rgb/image_raw", "/camera/depth/image")),
    ],
)
def test_presets_receive_driver_topics(harness, preset, topics):
    camera = FakeCamera(COLOR, GROUND_TRUTH, Rig(INTRINSICS, INTRINSICS), topics)
    camera.depth = encode_depth(GROUND_TRUTH, "32FC1")
    harness.launch_node(camera=preset)
    assert_depth_matches(harness, camera)


def test_node_uses_latched_camera_info_and_tf_until_static(harness):
    camera = FakeCamera(COLOR, DEPTH, RIG, frames=("optical", "tof"))
    camera.omitted = {"color_info", "depth_info"}
    for stream, info in (("color", camera.color_info), ("depth", camera.depth_info)):
        harness.publish(
            f"/{stream}/camera_info", CameraInfo, {"header": encode_header(5, stream), **info}, TRANSIENT_LOCAL_QOS
        )
    harness.start_node()
    link = {"transforms": [encode_transform("optical", "tof", RIG.depth_to_color)]}
    harness.node.create_timer(0.1, lambda: harness.publish("/tf", TFMessage, link, 100))
    assert_depth_matches(harness, camera)
    harness.publish("/tf_static", TFMessage, link, TRANSIENT_LOCAL_QOS)
    harness.wait_until(lambda: not harness.node.count_subscribers("/tf"), camera)


def test_calibration_replaces_camera_info(harness, tmp_path):
    directory = tmp_path / "calibration"
    directory.mkdir()
    write_rig(directory, RIG)
    camera = FakeCamera(COLOR, DEPTH, RIG)
    camera.omitted = {"color_info", "depth_info"}
    node = harness.start_node(f"calibration:={directory}", "max_dept:=3")
    assert str(tmp_path / "none") in harness.set_parameter("calibration", str(tmp_path / "none")).reason
    assert_depth_matches(harness, camera)
    assert "did you mean max_depth?" in node.log

    directory.rename(tmp_path / "moved")
    assert harness.set_parameter("min_depth", 0.1).successful
    assert not harness.set_parameter("calibration", str(directory)).successful
    assert_depth_matches(harness, camera)


def test_missing_input_warning_lists_topics(harness):
    node = harness.launch_node()
    camera = FakeCamera(COLOR, DEPTH, RIG, ("/left/oak/rgb/image_raw", "/left/oak/stereo/image_raw"))
    harness.wait_until(lambda: "/left/oak/stereo/image_raw. Try camera:=oak namespace:=/left" in node.log, camera)


def test_duplicate_publishers_are_reported(harness):
    harness.start_node()
    statuses = harness.subscribe_diagnostics()
    camera = FakeCamera(COLOR, GROUND_TRUTH, Rig(INTRINSICS, INTRINSICS))
    assert_depth_matches(harness, camera)
    second_publisher = harness.node.create_publisher(Image, "/depth/image", 2)
    fields = camera.depth | {"header": encode_header(camera.sent_stamps[-1], "optical")}
    timer = harness.node.create_timer(0.1, lambda: second_publisher.publish(fill_message(Image(), fields)))
    harness.wait_until(lambda: statuses and "two cameras publish on /depth/image" in statuses[-1].message, camera)
    timer.cancel()
    harness.wait_until(lambda: statuses[-1].message == "Running", camera)


def test_inverted_transform_warns_until_corrected(harness):
    harness.start_node()
    harness.subscribe_outputs("points")
    statuses = harness.subscribe_diagnostics()
    camera = FakeCamera(COLOR, DEPTH, RIG, frames=("optical", "tof"))
    for pose, level, expected_message in (
        (RIG.depth_to_color.inverse(), "WARN", "is inverted"),
        (RIG.depth_to_color, "OK", "Running"),
    ):
        harness.publish_transforms(("optical", "tof", pose.translation, pose.quaternion))
        harness.wait_until(
            lambda expected_message=expected_message: statuses and expected_message in statuses[-1].message, camera
        )
        values = get_diagnostic_values(statuses)
        assert statuses[-1].level == getattr(statuses[-1], level)
    assert float(values["alignment_px"]) < 2 < 80 < float(values["valid_percent"])


def test_depth_clouds_need_neither_network_nor_color(harness):
    node = harness.start_faulty_node()
    harness.subscribe_outputs("obstacles", "clearing", "points")
    camera = FakeCamera(COLOR, DEPTH, RIG, frames=("tof", "tof"))
    clouds = harness.received["obstacles"]
    with harness.inject_fault("hang"):
        harness.wait_until(lambda: "hanging" in node.log and clouds, camera)
        camera.omitted = {"color", "color_info"}
        first_index = len(camera.sent_stamps)
        harness.wait_until(lambda: len(camera.sent_stamps) > first_index + 10, camera)
        harness.wait_until(lambda: set(camera.sent_stamps[first_index:]) <= set(map(get_stamp_ns, clouds)))
    assert (clouds[-1].header.frame_id, [field.name for field in clouds[-1].fields]) == ("tof", ["x", "y", "z"])
    harness.wait_until(lambda: camera.sent_stamps[-1] in map(get_stamp_ns, harness.received["clearing"]))
