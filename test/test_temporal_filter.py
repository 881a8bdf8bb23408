"""The temporal filter reduces flicker, with bounded lag and without ghosts."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scenes import add_depth_noise, create_cluttered_scene, create_texture

from hcgnet_ros.calibration.edges import apply_increment
from hcgnet_ros.filters.temporal import TemporalFilter, compute_grid_stride
from hcgnet_ros.geometry.camera import Camera, Rig, Transform
from hcgnet_ros.io.calibration import read_rig
from hcgnet_ros.io.images import read_color, read_depth
from hcgnet_ros.io.pairing import list_dataset
from hcgnet_ros.offline.sample_scene import Box, render_objects
from hcgnet_ros.parameters.declarations import Settings
from hcgnet_ros.pipeline.outputs import Output
from hcgnet_ros.pipeline.pipeline import Pipeline
from hcgnet_ros.pipeline.upsampling import UpsamplingModel

CAMERA = Camera.from_focal_length(160, 120, 130)
RIG = Rig(CAMERA, CAMERA)
PERIOD_NS = 33_000_000
COLOR = create_texture(120, 160)
WALL = np.full(CAMERA.shape, 2, np.float32)
ROWS, COLUMNS = np.indices(CAMERA.shape)


@pytest.fixture
def identity_network(monkeypatch):
    """Replaces the network, so that each difference between input and output is the filter's."""
    monkeypatch.setattr(
        UpsamplingModel, "upsample", lambda self, color, depth, *_: (depth.clone(), depth.isfinite().float())
    )


def process_frames(frames, rig=RIG, **settings):
    pipeline = Pipeline(Settings(**settings))
    return [
        pipeline.process_frame(*frame, rig, Output.DEPTH, 1 + index * PERIOD_NS).depth
        for index, frame in enumerate(frames)
    ]


def measure_flicker(depths):
    """Return the fraction of pixels whose validity toggles, and the mean change of depth within 1 m."""
    pairs = list(zip(depths[1:], depths[2:]))
    toggling = np.mean([np.isnan(first) != np.isnan(second) for first, second in pairs])
    change = np.mean([np.abs(first - second)[(first < 1) & (second < 1)].mean() for first, second in pairs])
    return np.array([toggling, change])


def test_flicker_of_a_real_stationary_camera_is_reduced(data):
    directory = data / "cameras/realsense_still"
    frames = [(read_color(pair.color), read_depth(pair.depth)) for pair in list_dataset(directory)]
    filtered = measure_flicker(process_frames(frames, read_rig(directory)))
    ratios = filtered / measure_flicker([depth for _, depth in frames])
    assert (ratios <= (0.35, 0.4)).all(), ratios


@pytest.mark.parametrize(
    ("twist", "max_ratio"), [((0, 0.01, 0, 0, 0, 0), 0.65), ((0.003, 0, 0.005, 0.008, 0, 0.01), 0.8)]
)
def test_noise_is_reduced_while_the_camera_moves(identity_network, twist, max_ratio):
    camera, objects = (
        Camera.from_focal_length(320, 240, 260),
        create_cluttered_scene(np.random.default_rng(1), count=16),
    )
    views = [
        render_objects(camera, apply_increment(Transform(), index * np.array(twist)), objects) for index in range(12)
    ]
    frames = [(color, add_depth_noise(depth, seed)) for seed, (color, depth) in enumerate(views)]
    error = np.abs(process_frames(frames, Rig(camera, camera))[-1] / views[-1][1] - 1)
    assert np.median(error) < max_ratio * np.median(np.abs(frames[-1][1] / views[-1][1] - 1))
    assert error.max() < 0.025


def test_moving_object_leaves_no_ghost_while_the_camera_moves(identity_network):
    camera, objects = (
        Camera.from_focal_length(320, 240, 260),
        create_cluttered_scene(np.random.default_rng(1), near=1.5, count=16),
    )
    frames = []
    for index in range(5):
        box = Box((0.06 * index - 0.3, -0.1, 1), (0.06 * index - 0.15, 0.1, 1.1), (250, 20, 20))
        pose = apply_increment(Transform(), np.array([0, 0.015 * index, 0]))
        frames.append(render_objects(camera, pose, [*objects, box]))
    for actual, (_, expected) in zip(process_frames(frames, Rig(camera, camera)), frames):
        assert (actual <= 1.0041 * expected).all()
        assert (actual >= 0.9849 * expected).all()
    assert not np.array_equal(actual, expected)


@pytest.mark.parametrize("region", [np.s_[:], np.s_[40:80, 50:100]])
@pytest.mark.parametrize("speed", [0.05, 0.3, 2])
def test_approaching_wall_does_not_lag_although_its_color_is_constant(identity_network, speed, region):
    expected_depths = [WALL.copy() for _ in range(12)]
    for index, expected in enumerate(expected_depths):
        expected[region] = 1.2 - speed * index / 30
    for actual, expected in zip(process_frames([(COLOR, depth) for depth in expected_depths]), expected_depths):
        assert actual[50:70, 60:90].max() < 1.005 * expected[60, 70]


@pytest.mark.parametrize("background", [2, np.nan])
@pytest.mark.parametrize("is_visible", [True, False])
def test_thrown_ball_appears_only_at_its_current_position(identity_network, background, is_visible):
    distances = [np.hypot(ROWS - 60, COLUMNS - column) for column in (999, 999, 30, 60, 90, 999)]
    colors = [np.where((distance < 9)[..., None] & is_visible, np.uint8(255), COLOR // 2) for distance in distances]
    depths = [np.where(distance < 9, 1, background).astype(np.float32) for distance in distances]
    for actual, distance in zip(process_frames(list(zip(colors, depths))), distances):
        np.testing.assert_allclose(actual[distance < 9], 1, rtol=0.005)
        assert not (actual[distance >= 9] < 1.9).any()


@pytest.mark.parametrize("gray_level", [4, 128, 255])
@pytest.mark.parametrize("scene", ["object before nothing", "pole without return"])
def test_no_ghost_where_color_cannot_show_motion(identity_network, scene, gray_level):
    color = np.full_like(COLOR, gray_level)
    color[:20, :20] = COLOR[:20, :20]
    if scene == "object before nothing":
        depths = [np.where((abs(COLUMNS - 50 - 6 * i) < 15) & (abs(ROWS - 70) < 30), 1, np.nan) for i in range(4)]
    else:
        depths = [np.where((i > 0) & (abs(COLUMNS - 80) < 3), np.nan, 3) for i in range(4)]
    np.testing.assert_array_equal(process_frames([(color, np.float32(depth)) for depth in depths]), depths)


@pytest.mark.parametrize("event", [None, "gap", "rewind", "calibration", "parameter", "no stamp"])
def test_temporal_state_resets(identity_network, event):
    pipeline, depth = Pipeline(Settings()), WALL.copy()
    pipeline.process_frame(COLOR, depth, RIG, Output.DEPTH, 10 * PERIOD_NS)
    depth[50:58, 50:58] = np.nan
    stamp = {"gap": 40 * PERIOD_NS, "rewind": PERIOD_NS, "no stamp": None}.get(event, 11 * PERIOD_NS)
    rig = Rig(*[replace(CAMERA, fx=131)] * 2) if event == "calibration" else RIG
    pipeline = pipeline.reconfigure({"max_depth": 9}) if event == "parameter" else pipeline
    assert np.isnan(pipeline.process_frame(COLOR, depth, rig, Output.DEPTH, stamp).depth[54, 54]) == bool(event)


def test_dropout_is_bridged_for_four_frames(identity_network):
    depth = WALL.copy()
    depth[50:58, 50:58] = np.nan
    outputs = process_frames([(COLOR, WALL), *[(COLOR, depth)] * 6])
    assert [np.isfinite(output[54, 54]) for output in outputs] == [True] * 5 + [False] * 2


@pytest.mark.parametrize("is_moving", [False, True])
def test_strided_grid_covers_an_image_of_odd_size(is_moving):
    camera = Camera.from_focal_length(801, 603, 700)
    depth, confidence = torch.full(camera.shape, 2.0), torch.ones(camera.shape)
    stride = compute_grid_stride(camera.shape)
    classes = torch.full_like(depth[::stride, ::stride], 2, dtype=torch.uint8)
    module = TemporalFilter(camera, is_moving)
    actual, _ = module(depth, confidence, depth, depth + 0.002, confidence, classes, torch.eye(4))
    assert stride == 2
    np.testing.assert_allclose(actual, 2.0009 if is_moving else 2.0018, atol=1e-5)
