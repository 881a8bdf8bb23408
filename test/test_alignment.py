"""Camera motion, the correction for the time offset, and the alignment monitor."""

import csv
from dataclasses import replace

import cv2
import numpy as np
import pytest
import torch
from random_streams import COLOR_CAMERA, Card, add_noise, create_cards, generate_stream, render_color, render_depth
from scenes import add_depth_noise, create_cluttered_scene, create_texture

from hcgnet_ros.calibration.camera_motion import estimate_camera_motion
from hcgnet_ros.calibration.edges import apply_increment
from hcgnet_ros.calibration.tracker import AlignmentTracker
from hcgnet_ros.filters.rotation import rotate_depth
from hcgnet_ros.geometry.camera import Camera, Rig, Transform
from hcgnet_ros.geometry.rectification import ColorImage
from hcgnet_ros.io.calibration import read_rig
from hcgnet_ros.io.images import read_color, read_depth
from hcgnet_ros.io.pairing import list_dataset
from hcgnet_ros.offline.sample_scene import render_objects
from hcgnet_ros.parameters.declarations import Settings
from hcgnet_ros.pipeline.frame_geometry import create_registered_rig
from hcgnet_ros.pipeline.outputs import Output
from hcgnet_ros.pipeline.pipeline import Pipeline

CAMERA = COLOR_CAMERA
REGISTERED_RIG = Rig(CAMERA, CAMERA)
RIG = Rig(CAMERA, CAMERA.resize(160, 120), apply_increment(Transform((0.06, 0.0, 0.0)), np.radians([3, 0, 0])))
OPTICAL_TO_BODY = Transform.from_quaternion((0, 0, 0), (-0.5, 0.5, -0.5, 0.5))
OBJECTS = create_cluttered_scene(np.random.default_rng(0))
COLOR = render_objects(CAMERA, Transform(), OBJECTS)[0]
DEPTH = add_depth_noise(render_objects(RIG.depth, RIG.depth_to_color, OBJECTS)[1])


def track_frames(rig, frames, rate_hz=30, correct_rotation=True):
    """Return the result for each (color, depth). A `rate_hz` of None gives frames without stamps."""
    tracker = AlignmentTracker(rig, correct_rotation)
    stamps = [rate_hz and 1 + round(index / rate_hz * 1e9) for index in range(len(frames))]
    return [tracker.process_frame(ColorImage(color), depth, stamp) for (color, depth), stamp in zip(frames, stamps)]


def assert_no_correction_or_warning(results):
    assert [(result.correction, result.warning) for result in results] == [(None, "")] * len(results)


def read_frames(directory, count=None):
    return [(read_color(pair.color), read_depth(pair.depth)) for pair in list_dataset(directory)[:count]]


@pytest.mark.parametrize("first_seed", range(0, 200, 50))
def test_calibrated_camera_gets_no_correction_and_no_warning(first_seed):
    failures = {}
    for seed in range(first_seed, first_seed + 50):
        rig, frames = generate_stream(seed)
        tracker = AlignmentTracker(rig, correct_rotation=True)
        for color, depth, stamp in frames:
            result = tracker.process_frame(ColorImage(color), depth, stamp)
            if result.correction is not None or result.warning:
                failures[seed] = result.correction, result.warning
    assert failures == {}


def test_camera_motion_recovers_rotation_and_translation():
    objects = create_cluttered_scene(np.random.default_rng(1), count=16)
    twist = np.array([0.01, -0.02, 0.005, 0.02, 0.0, -0.01])
    previous = render_objects(CAMERA, Transform(), objects)[0]
    current, depth = render_objects(CAMERA, apply_increment(Transform(), twist), objects)
    actual = estimate_camera_motion(previous, current, CAMERA, depth, REGISTERED_RIG).twist
    np.testing.assert_allclose(actual[:3], twist[:3], atol=0.002)
    np.testing.assert_allclose(actual[3:], twist[3:], atol=0.005)


@pytest.mark.parametrize("rate_hz", [5, 30])
@pytest.mark.parametrize("width", [0.2, 0.9])
def test_textured_moving_object_does_not_move_a_static_pole(rate_hz, width):
    rng = np.random.default_rng(0)
    pole = Card(0.5, -1, 0.04, 2, 2.5, np.array([30, 120, 40]))
    cards = [*create_cards(rng, 0), pole, Card(-0.65, -0.4, width, 0.8, 1, np.full(3, 90), 0.025 * rate_hz, 11)]
    frames = [
        add_noise(rng, render_color(cards, (0, 0), time), render_depth(cards, REGISTERED_RIG, (0, 0), time - 0.03))
        for time in np.arange(9) / rate_hz
    ]
    assert_no_correction_or_warning(track_frames(REGISTERED_RIG, frames, rate_hz))


@pytest.mark.parametrize(("offset_s", "rate_hz"), [(-0.03, 30), (0.02, 15)])
def test_time_offset_is_corrected_only_while_the_camera_rotates(offset_s, rate_hz):
    objects, angular_velocity = create_cluttered_scene(np.random.default_rng(1), count=16), np.array([0.2, 0.6, 0])
    frames = []
    for time in np.arange(7) / rate_hz:
        color_pose, depth_pose = (apply_increment(Transform(), angular_velocity * t) for t in (time, time + offset_s))
        depth = render_objects(RIG.depth, depth_pose @ RIG.depth_to_color, objects)[1]
        frames.append((render_objects(CAMERA, color_pose, objects)[0], depth))
    results = track_frames(RIG, [*frames, frames[-1]], rate_hz)
    assert all(result.correction is None for result in (*results[:4], results[-1]))
    for result in results[4:-1]:
        np.testing.assert_allclose(result.correction, angular_velocity * offset_s, atol=1 / CAMERA.fx)
    assert not any(result.warning for result in results)
    assert all(result.correction is None for result in track_frames(RIG, frames, rate_hz, correct_rotation=False))


@pytest.mark.parametrize("rate_hz", [1, None])
@pytest.mark.parametrize("degrees", [(0, 2, 0), (-1.5, 1, 0)])
def test_small_constant_offset_is_reported_only_after_several_views(degrees, rate_hz):
    rig = replace(RIG, depth_to_color=apply_increment(RIG.depth_to_color, np.radians(degrees)))
    one_view = track_frames(rig, [(COLOR, DEPTH)] * 4, rate_hz)
    assert_no_correction_or_warning(one_view)
    assert one_view[-1].offset * CAMERA.width == pytest.approx(CAMERA.fx * np.radians(np.hypot(*degrees[:2])), abs=2.5)
    scenes = [create_cluttered_scene(np.random.default_rng(seed)) for seed in range(4)]
    colors = [render_objects(CAMERA, Transform(), objects)[0] for objects in scenes]
    depths = [render_objects(RIG.depth, RIG.depth_to_color, objects)[1] for objects in scenes]
    results = track_frames(rig, list(zip(colors, depths)), rate_hz)
    assert_no_correction_or_warning(results[:2])
    assert "hcgnet calibrate" in results[-1].warning
    assert results[-1].correction is None


@pytest.mark.parametrize(
    ("changes", "expected_message"),
    [
        ({"depth_to_color": RIG.depth_to_color.inverse()}, "inverted"),
        ({"depth_to_color": OPTICAL_TO_BODY @ RIG.depth_to_color @ OPTICAL_TO_BODY.inverse()}, "body axes"),
        ({"depth_to_color": apply_increment(RIG.depth_to_color, np.radians([0, 8, 0]))}, "hcgnet calibrate"),
        ({"depth": replace(RIG.depth, fx=82, fy=82)}, "depth_info_topic"),
        ({"depth": replace(RIG.depth, fx=160, fy=160)}, "depth_info_topic"),
    ],
)
def test_gross_error_is_reported_from_the_second_frame_of_one_view(changes, expected_message):
    first, second = track_frames(replace(RIG, **changes), [(COLOR, DEPTH)] * 2)
    assert not first.warning
    assert expected_message in second.warning


def test_monitor_warning_does_not_change_the_output(monkeypatch):
    rig, pipeline = replace(RIG, depth_to_color=RIG.depth_to_color.inverse()), Pipeline(Settings(max_width=160))
    actual = pipeline.process_frame(COLOR, DEPTH, rig, Output.DEPTH | Output.CONFIDENCE)
    assert "inverted" in pipeline.status.warning
    monkeypatch.setattr("hcgnet_ros.calibration.monitor.AlignmentMonitor.is_due", lambda *_: False)
    pipeline.reset()
    expected = pipeline.process_frame(COLOR, DEPTH, rig, Output.DEPTH | Output.CONFIDENCE)
    assert not pipeline.status.warning
    for name in (Output.DEPTH, Output.CONFIDENCE):
        np.testing.assert_array_equal(actual.arrays[name], expected.arrays[name])


def test_pipeline_reports_an_aligned_frame():
    pipeline = Pipeline(Settings(max_width=160))
    frame = pipeline.process_frame(COLOR, DEPTH, RIG, Output.DEPTH, 1)
    status = pipeline.status
    assert (status.alignment_px < 0.75, status.alignment_corrected, status.warning) == (True, False, "")
    assert status.valid_percent == pytest.approx(100 * np.isfinite(frame.depth).mean(), abs=2)


@pytest.mark.parametrize(
    ("transform", "max_depth", "expected_message"),
    [
        (OPTICAL_TO_BODY @ RIG.depth_to_color, 0, "outside the color image. The transform has body axes"),
        (RIG.depth_to_color, 0.1, "max_depth may remove it"),
    ],
)
def test_pipeline_names_the_cause_of_an_empty_output(transform, max_depth, expected_message):
    pipeline = Pipeline(Settings(max_depth=max_depth, max_width=160))
    pipeline.process_frame(COLOR, DEPTH, replace(RIG, depth_to_color=transform), Output.DEPTH, 1)
    assert expected_message in pipeline.status.warning


@pytest.mark.parametrize(
    ("color", "depth"),
    [
        (np.random.default_rng(0).integers(0, 6, COLOR.shape, np.uint8), DEPTH),
        (np.full_like(COLOR, 255), DEPTH),
        (create_texture(*CAMERA.shape), add_depth_noise(np.full_like(DEPTH, 2))),
        (COLOR, np.full_like(DEPTH, np.nan)),
    ],
)
def test_offset_is_unknown_without_edges(color, depth):
    results = track_frames(RIG, [(color, depth)] * 2, 1)
    assert_no_correction_or_warning(results)
    assert np.isnan(results[-1].offset)


@pytest.mark.parametrize("shape", [(1, 1), (3, 500), (40, 2)])
def test_tracker_accepts_tiny_images(shape):
    rng, camera = np.random.default_rng(0), Camera.from_focal_length(*shape[::-1], 100)
    frames = [(rng.integers(0, 256, (*shape, 3), np.uint8), 1 + rng.random(shape, np.float32)) for _ in range(3)]
    assert_no_correction_or_warning(track_frames(Rig(camera, camera), frames))


@pytest.mark.parametrize("name", ["azure_kinect", "stereo_rgbd", "realsense_still", "phone_lidar"])
def test_real_calibrated_camera_gets_no_warning(data, name):
    directory = data / "cameras" / name
    frames = read_frames(directory, 3)
    rig = Rig(*[Camera.from_focal_length(1920, 1440, 1450)] * 2) if name == "phone_lidar" else read_rig(directory)
    for rate_hz in (None, 1):
        assert_no_correction_or_warning(track_frames(rig.rescale_to_image(*frames[0]), frames, rate_hz))


@pytest.mark.parametrize("name", ["azure_kinect", "stereo_rgbd"])
def test_inverted_transform_is_named_on_real_frames(data, name):
    rig = read_rig(data / "cameras" / name)
    rig = replace(rig, depth_to_color=rig.depth_to_color.inverse())
    assert "inverted" in track_frames(rig, read_frames(data / "cameras" / name, 1) * 2)[-1].warning


@pytest.mark.parametrize("name", ["azure_kinect", "stereo_rgbd", "realsense_still", "kinect_v1_poses"])
def test_wrong_intrinsics_are_named_on_real_frames(data, name):
    rig = read_rig(data / "cameras" / name)
    rig = replace(rig, depth=replace(rig.depth, fx=0.63 * rig.depth.fx, fy=0.63 * rig.depth.fy))
    assert "intrinsics" in track_frames(rig, read_frames(data / "cameras" / name, 1) * 2)[-1].warning


def test_unregistered_files_without_calibration_are_named(data):
    frames = read_frames(data / "cameras/stereo_rgbd", 1)
    rig = create_registered_rig(frames[0][0].shape, frames[0][1].shape)
    assert "(calibration)" in track_frames(rig, frames, None)[0].warning


def measure_misalignment_px(color, depth):
    """Independently of the product: the shift that puts the most color gradient under the depth edges."""
    gray, total = cv2.GaussianBlur(color.astype(np.float32).mean(2), (0, 0), 1), 0
    for axis in (0, 1):
        gradient = np.abs(np.gradient(gray, axis=axis))
        gradient /= cv2.blur(gradient, (31, 31)) + 1
        edges = np.fmax(np.roll(depth, 2, axis), np.roll(depth, -2, axis)) > 1.06 * depth
        total = total + cv2.matchTemplate(np.pad(gradient, 24, "reflect"), edges.astype(np.float32), cv2.TM_CCORR)
    return np.hypot(*np.subtract(np.unravel_index(total.argmax(), total.shape), 24))


def test_correction_aligns_a_real_rotating_camera(data):
    directory = data / "cameras/kinect_v1"
    rig = read_rig(directory)
    tracker, before, after = AlignmentTracker(rig, correct_rotation=True), [], []
    with (directory / "stamps.csv").open() as file:
        stamps = [round(float(row["color_stamp"]) * 1e9) for row in csv.DictReader(file)]
    for (color, depth), stamp in zip(read_frames(directory), stamps):
        result = tracker.process_frame(ColorImage(color), depth, stamp)
        assert not result.warning
        before.append(measure_misalignment_px(color, depth))
        if result.correction is not None:
            rotation = torch.from_numpy(cv2.Rodrigues(result.correction)[0]).float()
            depth = rotate_depth(torch.from_numpy(depth), rotation, rig.color).numpy()
        after.append(measure_misalignment_px(color, depth))
    assert np.median(before) > 12
    assert np.median(after) <= 3.5
