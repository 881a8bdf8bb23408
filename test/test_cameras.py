"""Each preset with its driver's topics, encodings, frames and stamps; and real frames through the node."""

from dataclasses import replace

import cv2
import numpy as np
import pytest
from scenes import AZURE_COLOR, AZURE_DEPTH, AZURE_TF, render_plane_depth

pytest.importorskip("rclpy")

from ros_harness import FakeCamera, get_pixels, get_points

from hcgnet_ros.evaluation.baselines import upsample_nearest
from hcgnet_ros.geometry.camera import Camera, Rig, Transform
from hcgnet_ros.io.calibration import read_rig
from hcgnet_ros.io.images import read_color, read_depth
from hcgnet_ros.messages.fields import encode_depth, encode_image
from hcgnet_ros.parameters.declarations import Settings
from hcgnet_ros.parameters.launch_config import TOF_ARGUMENTS
from hcgnet_ros.pipeline.outputs import Output
from hcgnet_ros.pipeline.pipeline import Pipeline

# A slanted wall reveals any error in the intrinsics or extrinsics.
WALL_NORMAL = np.array([0.36, 0.48, 0.8])
WALL_DISTANCE = 1.2
WALL_COLOR = (250, 120, 10)
NO_ROTATION = (0.0, 0.0, 0.0, 1.0)
NO_TRANSLATION = (0.0, 0.0, 0.0)
OPTICAL_ROTATION = (-0.5, 0.5, -0.5, 0.5)
VGA = Camera(640, 480, 526.6, 526.6, 318.5, 241.2)
KINECT2_IR = Camera(512, 424, 365.0, 365.0, 257.0, 208.0, (0.09, -0.27, 0.0, 0.0, 0.09))
KINECT2_HD = Camera(1920, 1080, 1060.0, 1060.0, 960.0, 540.0)
KINECT2_TF = ("kinect2_rgb_optical_frame", "kinect2_ir_optical_frame", (-0.052, 0.0, 0.0), NO_ROTATION)


def create_wall_camera(rig, topics, frames, encoding="rgb8"):
    color = np.full((*rig.color.shape, 3), WALL_COLOR, np.uint8)
    camera = FakeCamera(
        color, render_plane_depth(rig.depth, WALL_NORMAL, WALL_DISTANCE, rig.depth_to_color), rig, topics, frames
    )
    if encoding != "rgb8":
        camera.color = encode_image(cv2.cvtColor(color, getattr(cv2, f"COLOR_RGB2{encoding[:-1].upper()}")), encoding)
    return camera


def halve_resolution(rig):
    color, depth = (camera.limit_width(camera.width // 2) for camera in (rig.color, rig.depth))
    return replace(rig, color=color, depth=depth)


def assert_cloud_matches_wall(harness, camera, min_valid_fraction):
    harness.subscribe_outputs("points")
    cloud = harness.wait_for_outputs(camera)["points"]
    xyz = get_points(cloud)[..., :3]
    assert cloud.header.frame_id == camera.frames[0]
    assert np.isfinite(xyz[..., 2]).mean() > min_valid_fraction
    assert np.nanquantile(np.abs(xyz @ WALL_NORMAL - WALL_DISTANCE), 0.99) < 0.003
    assert tuple(get_points(cloud)[cloud.height // 2, cloud.width // 2].view(np.uint8)[14:11:-1]) == WALL_COLOR
    scale_factor = camera.color_info["k"][0] / camera.depth_info["k"][0]
    assert camera.color_info["width"] / cloud.width <= max(1, scale_factor)  # At least the sensor's density


@pytest.mark.compatibility
def test_default_preset_is_azure_kinect(harness):
    rig = halve_resolution(Rig(AZURE_COLOR, AZURE_DEPTH, Transform.from_quaternion(*AZURE_TF[2:]).inverse()))
    camera = create_wall_camera(
        rig, ("/rgb/image_raw", "/depth/image_raw"), ("rgb_camera_link", "depth_camera_link"), "bgra8"
    )
    camera.depth_offset_ns = -220_000
    harness.launch_node()
    harness.publish_transforms(("camera_base", "depth_camera_link", (0.0, 0.0, 0.0018), OPTICAL_ROTATION), AZURE_TF)
    assert_cloud_matches_wall(harness, camera, min_valid_fraction=0.6)


@pytest.mark.parametrize("suffix", ["", "_rect"])
def test_kinect2_shares_camera_info_between_raw_and_rectified(harness, suffix):
    rig = halve_resolution(Rig(KINECT2_HD, KINECT2_IR, Transform(KINECT2_TF[2])))
    topics = (f"/kinect2/hd/image_color{suffix}", f"/kinect2/sd/image_depth{suffix}")
    camera = create_wall_camera(rig, topics, KINECT2_TF[:2], "bgr8")
    if suffix:
        camera.depth = encode_depth(
            render_plane_depth(rig.depth.remove_distortion(), WALL_NORMAL, WALL_DISTANCE, rig.depth_to_color), "16UC1"
        )
    harness.launch_node(camera="kinect2", **({"color_topic": topics[0], "depth_topic": topics[1]} if suffix else {}))
    harness.node.create_timer(0.01, lambda: harness.publish_transforms(KINECT2_TF))
    assert_cloud_matches_wall(harness, camera, min_valid_fraction=0.7)


def test_kinect_v1_without_color_header_or_tf(harness):
    color = replace(VGA, distortion=(0.1027, -0.1865, 0.0, 0.0, 0.0))
    rig = Rig(color, Camera(640, 480, 587.0, 587.0, 317.4, 234.3), Transform((-0.025, 0.0, 0.0)))
    camera = create_wall_camera(rig, ("/kinect/image_raw", "/kinect/depth/image_raw"), ("kinect_rgb", "kinect_depth"))
    camera.color_has_header = False
    camera.color_info["distortion_model"] = camera.depth_info["distortion_model"] = ""
    harness.launch_node(camera="kinect_v1", depth_to_color="[-0.025, 0, 0, 0, 0, 0, 1]")
    assert_cloud_matches_wall(harness, camera, min_valid_fraction=0.75)


def test_xtion_depth_is_already_registered(harness):
    topics = ("/camera/rgb/image_raw", "/camera/depth/image_raw")
    camera = create_wall_camera(Rig(VGA, VGA), topics, ("camera_rgb_optical_frame",) * 2)
    camera.depth_offset_ns = 15_000_000
    harness.launch_node(camera="xtion")
    harness.publish_transforms(
        ("camera_rgb_optical_frame", "camera_depth_optical_frame", (-0.025, 0.0, 0.0), NO_ROTATION)
    )
    assert_cloud_matches_wall(harness, camera, min_valid_fraction=0.99)


def test_femto_labels_eight_coefficients_plumb_bob(harness):
    rig = halve_resolution(Rig(AZURE_COLOR, AZURE_DEPTH, Transform((-0.032, 0.0, 0.0))))
    frames = ("camera_color_optical_frame", "camera_depth_optical_frame")
    camera = create_wall_camera(rig, ("/camera/color/image_raw", "/camera/depth/image_raw"), frames)
    camera.color_info["distortion_model"] = camera.depth_info["distortion_model"] = "plumb_bob"
    harness.launch_node(camera="femto")
    harness.publish_transforms((*frames, (-0.032, 0.0, 0.0), NO_ROTATION))
    assert_cloud_matches_wall(harness, camera, min_valid_fraction=0.6)


def test_realsense_with_tf_chain_and_independent_stamps(harness):
    rig = Rig(
        Camera.from_focal_length(1280, 720, 915), Camera.from_focal_length(848, 480, 425), Transform((0.015, 0.0, 0.0))
    )
    topics = ("/camera/camera/color/image_raw", "/camera/camera/depth/image_rect_raw")
    camera = create_wall_camera(rig, topics, ("camera_color_optical_frame", "camera_depth_optical_frame"))
    camera.depth_offset_ns = 30_000_000
    harness.launch_node(camera="realsense")
    harness.publish_transforms(
        ("camera_link", "camera_depth_frame", NO_TRANSLATION, NO_ROTATION),
        ("camera_depth_frame", "camera_depth_optical_frame", NO_TRANSLATION, OPTICAL_ROTATION),
        ("camera_link", "camera_color_frame", (0.0, 0.015, 0.0), NO_ROTATION),
        ("camera_color_frame", "camera_color_optical_frame", NO_TRANSLATION, OPTICAL_ROTATION),
    )
    assert_cloud_matches_wall(harness, camera, min_valid_fraction=0.99)


@pytest.mark.parametrize("encoding", ["32FC1", "mono16"])
def test_tof_module_with_separate_color_camera(harness, encoding):
    rig = Rig(VGA, Camera.from_focal_length(224, 172, 130), Transform((0.0, 0.04, 0.0)))
    camera = create_wall_camera(rig, ("/usb/image_raw", "/tof/depth_image_0"), ("usb", "tof"))
    camera.depth = encode_depth(render_plane_depth(rig.depth, WALL_NORMAL, WALL_DISTANCE, rig.depth_to_color), encoding)
    camera.depth_offset_ns = 2_030_000_000
    arguments = {"color_topic": camera.topics[0], "depth_topic": camera.topics[1], "time_offset": "-2"}
    harness.launch_node(TOF_ARGUMENTS, depth_to_color="0 0.04 0 0 0 0 1", **arguments)
    assert_cloud_matches_wall(harness, camera, min_valid_fraction=0.99)


def test_two_cameras_in_two_namespaces(harness):
    cameras = []
    for name, distance in (("left", 1), ("right", 2)):
        harness.launch_node(namespace=name)
        harness.subscribe_outputs("depth/image_rect", namespace=f"{name}/")
        color, depth = np.zeros((480, 640, 3), np.uint8), np.full((120, 160), distance, np.float32)
        topics = (f"/{name}/rgb/image_raw", f"/{name}/depth/image_raw")
        cameras.append(FakeCamera(color, depth, Rig(VGA, VGA.resize(160, 120)), topics, (name, name)))
    harness.wait_until(lambda: all(harness.received.values()), *cameras)
    for name, distance in (("left", 1), ("right", 2)):
        for image in harness.received[f"{name}/depth/image_rect"]:
            np.testing.assert_allclose(get_pixels(image), distance, rtol=1e-4)


def read_first_frame(directory):
    return read_color(directory / "color/0000.jpg"), read_depth(directory / "depth/0000.png"), read_rig(directory)


def process_with_node(harness, directory, transform):
    """Return the node's color and depth for the first frame in `directory`."""
    harness.start_node()
    harness.publish_transforms(transform)
    harness.subscribe_outputs("depth/image_rect", "color/image_rect")
    camera = FakeCamera(*read_first_frame(directory), frames=("rgb_camera_link", "depth_camera_link"))
    outputs = harness.wait_for_outputs(camera)
    return get_pixels(outputs["color/image_rect"]), get_pixels(outputs["depth/image_rect"])


def test_real_azure_kinect_depth_is_aligned_with_color(harness, data):
    directory = data / "cameras/azure_kinect"
    color, depth = process_with_node(harness, directory, AZURE_TF)
    mug = (depth < 0.45)[:600].astype(np.uint8)
    outline = cv2.morphologyEx(mug, cv2.MORPH_GRADIENT, np.ones((2, 2))) > 0
    outline[378:, 335:490] = False  # The mug's dark print causes holes.
    rows, columns = np.nonzero(outline)
    blurred = cv2.GaussianBlur(color[:600].astype(np.float32), (0, 0), 1.5)
    gradient = np.hypot(cv2.Sobel(blurred, -1, 1, 0), cv2.Sobel(blurred, -1, 0, 1)).sum(2)
    shifts = range(-12, 13)
    scores = {(y, x): gradient[(rows - y) % 600, (columns - x) % 1280].mean() for y in shifts for x in shifts}
    assert np.abs(max(scores, key=scores.get)).max() <= 4

    # The wall does not show through those holes.
    assert np.nanmax(depth[400:620, 340:490]) < 0.35
    # The handle, at 30 cm, does not grow into its occlusion shadow.
    outputs = Pipeline(Settings()).process_frame(*read_first_frame(directory), Output.REGISTERED_DEPTH)
    handle = np.s_[420:590, 525:620]
    measured = upsample_nearest(color, outputs.registered_depth)[handle] < 0.45
    is_near_measurement = cv2.dilate(measured.astype(np.uint8), np.ones((3, 3))) > 0
    assert np.sum(depth[handle] < 0.45) > 2000
    assert np.mean(is_near_measurement[depth[handle] < 0.45]) > 0.99


def test_real_stereo_depth_is_aligned_with_color(harness, data):
    directory = data / "cameras/stereo_rgbd"
    transform = read_rig(directory).depth_to_color
    frames = ("rgb_camera_link", "depth_camera_link")
    color, depth = process_with_node(harness, directory, (*frames, transform.translation, transform.quaternion))
    assert np.nanmax(depth) < 60  # 65535 means out of range.
    roi = np.s_[150:215, 380:560]  # The top of an orange bottle, in front of a gray floor
    is_orange = color[roi][..., 0] > 60 + color[roi][..., 2].astype(int)
    is_near = depth[roi] < 1.1 * np.nanmedian(depth[roi][is_orange])
    assert (is_orange & is_near).sum() / (is_orange | is_near).sum() > 0.9
