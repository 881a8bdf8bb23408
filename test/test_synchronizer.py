"""Matching of images, TF look-up, and the calibration that the synchronizer gives each frame."""

from dataclasses import replace
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
from scenes import AZURE_TF, create_message

from hcgnet_ros.geometry.camera import Camera, Transform
from hcgnet_ros.messages.fields import encode_camera_info, encode_depth, encode_image, encode_transform
from hcgnet_ros.messages.matching import MAX_QUEUE_BYTES, ApproximateTimeMatcher, StampedMessage
from hcgnet_ros.messages.synchronizer import RgbdSynchronizer
from hcgnet_ros.messages.topics import (
    CAMERA_INFO_INPUTS,
    COLOR_IMAGE,
    COLOR_INFO,
    DEPTH_IMAGE,
    DEPTH_INFO,
    IMAGE_INPUTS,
    TF_STATIC_TOPIC,
    TF_TOPIC,
)
from hcgnet_ros.messages.transforms import TransformBuffer, TransformUnavailableError
from hcgnet_ros.parameters.declarations import Settings
from hcgnet_ros.utils.errors import InputError

pytestmark = pytest.mark.compatibility
NS_PER_MS = 10**6
TOPICS = {name: f"/{name}" for name in (*IMAGE_INPUTS, *CAMERA_INFO_INPUTS)}
RAW = Camera(32, 24, 29, 29, 15.6, 12.3, (-0.22, 0.06, 0, 0, 0))
RECTIFIED = Camera(32, 24, 25, 25, 16.6, 12)
ROTATION = Transform(rotation=tuple(cv2.Rodrigues(np.radians([0.5, 1.5, 0.4]))[0].ravel().tolist()))
MONOCULAR_INFO = encode_camera_info(RAW)
CROPPED_INFO = MONOCULAR_INFO | {"p": encode_camera_info(RECTIFIED)["p"]}
STEREO_INFO = CROPPED_INFO | {"r": np.array(ROTATION.rotation)}


def create_stream(name, count, period=33, start=1000, lag=0, lost=(), stamped=True):
    """Return (arrival, stream, stamp, index) tuples, with times in milliseconds."""
    times = {index: start + index * period for index in range(count) if index not in lost}
    return [(time + lag, name, time * stamped, index) for index, time in times.items()]


def match_streams(*streams, matcher=None, data=b""):
    """Return the indices of the matched color and depth images."""
    matcher = matcher or ApproximateTimeMatcher(20 * NS_PER_MS)
    pairs = []
    for arrival, name, stamp, index in sorted(event for events in streams for event in events):
        image = StampedMessage(stamp * NS_PER_MS, arrival * NS_PER_MS, SimpleNamespace(index=index, data=data))
        pairs += matcher.add_image(image, is_depth=name == "depth")
    return [(color.message.index, depth.message.index) for color, depth in pairs]


@pytest.mark.parametrize("lag", [0, 120, 2000])
@pytest.mark.parametrize("skew", [0, 1, -15, 15])
def test_matcher_pairs_every_frame(skew, lag):
    actual = match_streams(create_stream("color", 80, lag=lag), create_stream("depth", 80, start=1000 + skew))
    assert actual == [(i, i) for i in range(80)]


@pytest.mark.parametrize("lossy_stream", ["color", "depth"])
def test_matcher_does_not_slip_after_lost_frame(lossy_stream):
    streams = [create_stream(name, 30, lost=[10] * (name == lossy_stream)) for name in ("color", "depth")]
    actual = match_streams(*streams, matcher=ApproximateTimeMatcher(50 * NS_PER_MS))
    assert actual == [(i, i) for i in range(30) if i != 10]


def test_matcher_pairs_slow_depth_with_nearest_color():
    streams = create_stream("color", 100), create_stream("depth", 15, period=200, start=1100)
    actual = match_streams(*streams, matcher=ApproximateTimeMatcher(50 * NS_PER_MS))
    assert actual == [(round((100 + 200 * i) / 33), i) for i in range(15)]


def test_matcher_resumes_when_bag_loops():
    matcher = ApproximateTimeMatcher(20 * NS_PER_MS)
    for _ in range(3):
        actual = match_streams(create_stream("color", 20), create_stream("depth", 19), matcher=matcher)
        assert actual == [(i, i) for i in range(19)]


def test_matcher_pairs_unstamped_color_by_arrival():
    actual = match_streams(create_stream("color", 30, lag=4, lost=[10], stamped=False), create_stream("depth", 30))
    assert actual == [(i, i) for i in range(30) if i != 10]


def test_matcher_estimates_skew_without_pairs():
    matcher = ApproximateTimeMatcher(20 * NS_PER_MS)
    assert not match_streams(
        create_stream("color", 9), create_stream("depth", 9, start=6000, lag=-5000), matcher=matcher
    )
    assert matcher.estimate_skew_ns() == 5000 * NS_PER_MS


def test_matcher_bounds_queue_bytes_when_depth_stops():
    matcher = ApproximateTimeMatcher(NS_PER_MS)
    data = range(2048 * 1536 * 4)  # Only its length is read.
    match_streams(create_stream("color", 200), matcher=matcher, data=data)
    retained = match_streams(create_stream("depth", 200), matcher=matcher)
    assert len(retained) == MAX_QUEUE_BYTES // len(data)
    assert retained[-1] == (199, 199)


def test_matcher_pairs_late_stream_beyond_byte_limit():
    streams = create_stream("color", 300), create_stream("depth", 300, lag=2000)
    actual = match_streams(*streams, matcher=ApproximateTimeMatcher(NS_PER_MS), data=range(2048 * 1536 * 4))
    assert all(color == depth for color, depth in actual)
    assert np.diff([0, *(color for color, _ in actual), 299]).max() <= 8


def test_synchronizer_waits_for_camera_info():
    synchronizer = RgbdSynchronizer(TOPICS, Settings())
    info = create_message(MONOCULAR_INFO)
    inputs = {COLOR_IMAGE: create_message({}, 7), DEPTH_IMAGE: create_message({}, 8), COLOR_INFO: info}
    for name, message in inputs.items():
        assert synchronizer.add_message(name, message, 0) == []
    assert synchronizer.last_error == "no camera info on /depth/camera_info"
    assert [frame.stamp_ns for frame in synchronizer.add_message(DEPTH_INFO, info, 0)] == [7]
    assert synchronizer.add_message(DEPTH_INFO, info, 0) == []


def create_tf_message(*links):
    return create_message({"transforms": [encode_transform(*link) for link in links]})


def create_static_buffer(*links):
    transforms = TransformBuffer()
    transforms.add_message(create_tf_message(*links))
    return transforms


def test_lookup_inverts_azure_driver_transform():
    transforms = create_static_buffer((*AZURE_TF[:2], Transform.from_quaternion(*AZURE_TF[2:])))
    actual = transforms.lookup_transform(*AZURE_TF[:2])
    np.testing.assert_allclose(actual.translation, (-0.032083, -0.002205, 0.003884), atol=2e-5)
    np.testing.assert_allclose(actual.rotation[3:6], (-0.001139, 0.996281, 0.086160), atol=2e-5)


def test_lookup_chains_through_common_parent():
    right_angle = Transform.from_quaternion((1, 0, 0), (0, 0, 0.5**0.5, 0.5**0.5))
    transforms = create_static_buffer(
        ("/base", "arm", right_angle), ("arm", "/tof", Transform((0, 2, 0))), ("base", "rgb", Transform((0, 0, 3)))
    )
    actual = transforms.lookup_transform("tof", "rgb")
    np.testing.assert_allclose(actual.matrix @ (1, 0, 0, 1), (-1, 1, -3, 1), atol=1e-9)
    assert transforms.lookup_transform("tof", "unknown") is None
    assert create_static_buffer(("a", "b", Transform()), ("b", "a", Transform())).lookup_transform("a", "c") is None


def create_pose(fraction):
    return Transform.from_quaternion((0.1 * fraction, 0, 0), (0, np.sin(fraction / 2), 0, np.cos(fraction / 2)))


@pytest.mark.parametrize("sign", [1, -1])
def test_lookup_interpolates_moving_transform(sign):
    transforms = TransformBuffer()
    for stamp_ms, fraction in ((1000, 0), (1100, 1)):
        message = create_tf_message(("rgb", "tof", create_pose(fraction), stamp_ms * NS_PER_MS))
        rotation = message.transforms[0].transform.rotation
        vars(rotation).update({name: sign**fraction * value for name, value in vars(rotation).items()})
        transforms.add_message(message, is_static=False)
    actual = transforms.lookup_transform("tof", "rgb", 1025 * NS_PER_MS)
    np.testing.assert_allclose(actual.matrix, create_pose(0.25).matrix, atol=1e-9)
    for stamp_ms in (900, 1101):
        with pytest.raises(TransformUnavailableError, match="'tof' moves, and has no value"):
            transforms.lookup_transform("tof", "rgb", stamp_ms * NS_PER_MS)


def test_lookup_rejects_motion_during_gap():
    transforms = TransformBuffer()
    for stamp_s in (1, 4):
        transforms.add_message(create_tf_message(("rgb", "tof", create_pose(stamp_s), stamp_s * 10**9)), 0, False)
    with pytest.raises(InputError, match=r"gap of 3\.0 s"):
        transforms.lookup_transform("tof", "rgb", 2 * 10**9)


def add_frame(synchronizer, time_ms, color_info=MONOCULAR_INFO, depth_info=MONOCULAR_INFO, frame_ids=("rgb", "tof")):
    """Add the four messages of one frame, and return the frames that result."""
    inputs = (
        (COLOR_INFO, color_info, frame_ids[0]),
        (DEPTH_INFO, depth_info, frame_ids[1]),
        (COLOR_IMAGE, encode_image(np.zeros((24, 32, 3), np.uint8), "rgb8"), frame_ids[0]),
        (DEPTH_IMAGE, encode_depth(np.ones((24, 32), np.float32), "32FC1"), frame_ids[1]),
    )
    time_ns = time_ms * NS_PER_MS
    return [
        frame
        for name, fields, frame_id in inputs
        for frame in synchronizer.add_message(name, create_message(fields, time_ns, frame_id), time_ns)
    ]


def add_transform(synchronizer, transform, stamp_ms, arrival_ms, topic=TF_TOPIC):
    message = create_tf_message(("rgb", "tof", transform, stamp_ms * NS_PER_MS))
    return synchronizer.add_message(topic, message, arrival_ms * NS_PER_MS)


@pytest.mark.parametrize("tf_lag_ms", [-300, 0, 100])
def test_synchronizer_uses_transform_at_image_stamp(tf_lag_ms):
    synchronizer = RgbdSynchronizer(TOPICS, Settings())
    frames = []
    for time_ms in range(1000, 3000, 10):
        if time_ms % 20 == 0:
            stamp_ms = time_ms - tf_lag_ms
            frames += add_transform(synchronizer, create_pose(stamp_ms / 3000), stamp_ms, time_ms)
        if 1500 < time_ms < 2500 and time_ms % 50 == 0:
            frames += add_frame(synchronizer, time_ms)
    assert len(frames) == 19
    for frame in frames:
        np.testing.assert_allclose(frame.depth_to_color.matrix, create_pose(frame.stamp_ns / 3e9).matrix, atol=1e-9)


@pytest.mark.parametrize("period_ms", [100, 1000])
@pytest.mark.parametrize("clock_offset_ms", [0, 10**7])
def test_jittering_transform_gives_constant_rig_without_delay(period_ms, clock_offset_ms):
    synchronizer = RgbdSynchronizer(TOPICS, Settings())
    rng = np.random.default_rng(0)
    transforms = set()
    for time_ms in range(1000, 8000, 100):
        if time_ms % period_ms == 0:
            add_transform(synchronizer, create_pose(1 + rng.normal(0, 1e-6)), time_ms + clock_offset_ms, time_ms)
        [frame] = add_frame(synchronizer, time_ms + 50)
        transforms.add(frame.depth_to_color)
    assert len(transforms) == 1


@pytest.mark.parametrize("speed", [0, 1])
def test_stopped_transform_expires_and_recovers(speed):
    synchronizer = RgbdSynchronizer(TOPICS, Settings())
    for time_ms in range(1000, 2000, 100):
        add_transform(synchronizer, create_pose(speed * time_ms / 1000), time_ms, time_ms)
    for time_ms in (4000, 9000):
        assert not add_frame(synchronizer, time_ms)
        assert "the transform of 'tof'" in synchronizer.last_error
    add_transform(synchronizer, create_pose(0), 20_000, 20_000)
    assert len(add_frame(synchronizer, 20_000)) == 1


def test_static_transform_does_not_expire():
    synchronizer = RgbdSynchronizer(TOPICS, Settings())
    add_transform(synchronizer, create_pose(1), 1, 1, TF_STATIC_TOPIC)
    assert len(add_frame(synchronizer, 10**9)) == 1
    assert not synchronizer.needs_tf


def decode_rig(color_name, depth_name, color_info, depth_info, frame_ids=("rgb", "rgb"), **parameters):
    topics = TOPICS | {COLOR_IMAGE: f"/color/{color_name}", DEPTH_IMAGE: f"/depth/{depth_name}"}
    synchronizer = RgbdSynchronizer(topics, Settings(**parameters))
    add_transform(synchronizer, Transform((0.05, 0, 0)), 0, 0, TF_STATIC_TOPIC)
    [frame] = add_frame(synchronizer, 1, color_info, depth_info, frame_ids)
    return frame.decode_images()[2]


@pytest.mark.parametrize(
    ("color_name", "depth_name", "info", "expected_color", "expected_depth", "expected_transform"),
    [
        ("image_rect_color", "image_rect", STEREO_INFO, RECTIFIED, RECTIFIED, Transform()),
        ("image_rect_color/zstd", "image", STEREO_INFO, RECTIFIED, RECTIFIED, Transform()),
        ("image_raw", "image_rect", STEREO_INFO, RAW, RECTIFIED, ROTATION.inverse()),
        ("image_raw", "image", STEREO_INFO, RAW, RECTIFIED, ROTATION.inverse()),
        ("image_rect", "image_raw", STEREO_INFO, RECTIFIED, RAW, ROTATION),
        ("image_raw", "image_raw", STEREO_INFO, RAW, RAW, Transform()),
        ("image_raw", "image_rect", CROPPED_INFO, RAW, RECTIFIED, Transform()),
        ("image_rect", "image_raw", CROPPED_INFO, RECTIFIED, RAW, Transform()),
        ("image_rect", "image", CROPPED_INFO, RECTIFIED, RECTIFIED, Transform()),
        ("image_raw", "image", CROPPED_INFO, RAW, RAW, Transform()),
        ("image_raw", "image_rect", MONOCULAR_INFO, RAW, RAW, Transform()),
        ("image_raw", "image", MONOCULAR_INFO | {"r": np.zeros(9), "p": np.zeros(12)}, RAW, RAW, Transform()),
    ],
)
def test_rig_follows_rectification_of_each_image(
    color_name, depth_name, info, expected_color, expected_depth, expected_transform
):
    rig = decode_rig(color_name, depth_name, info, info)
    for actual, expected in ((rig.color, expected_color), (rig.depth, expected_depth)):
        assert actual.has_same_pixels(expected)
    np.testing.assert_allclose(rig.depth_to_color.matrix, expected_transform.matrix, atol=1e-12)
    assert (rig.depth_to_color == Transform()) == (expected_transform == Transform())


@pytest.mark.parametrize(
    ("color_tx", "depth_tx", "frame_ids", "expected_x"),
    [
        (-2.5, 0, ("rgb", "rgb"), -0.1),  # Color is the right image, in the left camera's frame.
        (0, -2.5, ("rgb", "rgb"), 0.1),
        (-2.5, -2.5, ("rgb", "rgb"), 0),
        (0, 75, ("rgb", "rgb"), 0),  # depthai-ros
        (-2.5, 0, ("rgb", "tof"), 0.05),  # TF includes the baseline.
    ],
)
def test_rig_takes_baseline_from_tx(color_tx, depth_tx, frame_ids, expected_x):
    infos = [encode_camera_info(RECTIFIED), encode_camera_info(RECTIFIED)]
    for info, tx in zip(infos, (color_tx, depth_tx)):
        info["p"][3] = tx
    rig = decode_rig("image_rect", "image_rect", *infos, frame_ids)
    np.testing.assert_allclose(rig.depth_to_color.translation, (expected_x, 0, 0))


def test_given_transform_overrides_stereo_geometry():
    rig = decode_rig("image_raw", "image_rect", STEREO_INFO, STEREO_INFO, depth_to_color=(0.02, 0, 0, 0, 0, 0, 1))
    assert rig.depth_to_color == Transform((0.02, 0, 0))


@pytest.mark.parametrize(("color_name", "is_distorted"), [("image_rect_raw", True), ("image_rect_color", False)])
def test_d405_color_keeps_its_distortion(color_name, is_distorted):
    depth_info = encode_camera_info(replace(RAW, distortion=()))
    rig = decode_rig(color_name, "image_rect_raw", MONOCULAR_INFO, depth_info, ("rgb", "tof"))
    assert rig.color.distortion == (RAW.distortion if is_distorted else ())
