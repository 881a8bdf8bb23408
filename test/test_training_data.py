"""Camera simulation and targets from recordings."""

import numpy as np
import pytest
from scenes import add_depth_noise, create_box_scene, create_texture

from hcgnet_ros.data.physical_camera import SensorType, simulate_depth_camera
from hcgnet_ros.data.recording import create_input_and_target, prepare_recorded_frames, sample_recorded_crop
from hcgnet_ros.data.statistical_camera import apply_sensor_noise, resample_depth
from hcgnet_ros.data.synthetic_clutter import generate_clutter
from hcgnet_ros.data.synthetic_rooms import generate_room
from hcgnet_ros.io.calibration import write_scale_factor
from hcgnet_ros.io.images import write_color, write_depth
from hcgnet_ros.training.config import DataSources, load_data
from hcgnet_ros.utils.resize import resize_nearest

pytestmark = pytest.mark.compatibility
SHAPE = (60, 80)
NOISE_LEVEL = 0.005


def test_statistical_camera_measures_scene_and_leaves_occlusions_invalid():
    rng = np.random.default_rng(0)
    invalid_fractions = []
    for _ in range(60):
        color, ground_truth = generate_clutter(rng, [create_texture(200, 200)], 96)
        simulated = apply_sensor_noise(rng, color, ground_truth, (40, 40))
        assert np.isnan(simulated.depth[simulated.occlusion_mask_lr]).all()
        error = np.abs(simulated.depth / resize_nearest(ground_truth, (40, 40)) - 1)
        assert np.isnan(error).all() or np.nanmedian(error) < 0.03
        invalid_fractions.append(np.isnan(simulated.depth).mean())
    assert 0.05 < np.mean(invalid_fractions) < 0.5


@pytest.mark.parametrize("sensor_type", SensorType)
def test_physical_camera_measures_room_with_small_errors(sensor_type):
    rng = np.random.default_rng(0)
    errors = []
    for _ in range(12):
        color, ground_truth = generate_room(rng, [create_texture(200, 200)], 128)
        depth = simulate_depth_camera(rng, color, ground_truth, (64, 64), sensor_type).depth
        errors.append(np.abs(depth / resample_depth(ground_truth, (64, 64)) - 1))
    assert np.isfinite(errors).mean() > 0.4
    assert 0.0005 < np.nanmedian(errors) < 0.01


def create_stationary_frames(count=9):
    _, depth = create_box_scene(*SHAPE)
    return [(create_texture(*SHAPE), add_depth_noise(depth, seed, NOISE_LEVEL)) for seed in range(count)]


def create_target(frames, index=4):
    [frame] = prepare_recorded_frames(frames, 1, [index])
    return create_input_and_target(np.random.default_rng(0), frame, SHAPE)[1:]


def test_stationary_target_is_less_noisy_than_input_and_independent_of_it():
    frames = create_stationary_frames()
    depth, target = create_target(frames)
    np.testing.assert_array_equal(depth, frames[4][1])
    _, ground_truth = create_box_scene(*SHAPE)
    known = np.isfinite(target)
    target_error = (target / ground_truth - 1)[known]
    assert known.mean() > 0.7
    assert target_error.std() < 0.5 * NOISE_LEVEL
    assert abs(target_error.mean()) < 0.05 * NOISE_LEVEL
    assert abs(np.corrcoef(target_error, (depth / ground_truth - 1)[known])[0, 1]) < 0.06


def test_target_excludes_depth_edges():
    _, target = create_target(create_stationary_frames())
    _, ground_truth = create_box_scene(*SHAPE)
    is_edge = np.diff(ground_truth) != 0
    assert is_edge.any()
    assert np.isnan(target[:, 1:][is_edge]).all()
    assert np.isnan(target[:, :-1][is_edge]).all()


def test_target_excludes_pixels_whose_values_are_scattered():
    frames = create_stationary_frames()
    region = np.s_[2:10, 2:10]
    for index, (_, depth) in enumerate(frames):
        depth[region] *= 1 + 0.015 * (index - 4)
    _, target = create_target(frames)
    assert np.isfinite(target).mean() > 0.6
    assert np.isnan(target[region]).all()


def test_target_never_replaces_moving_object_by_background():
    frames = create_stationary_frames()
    color, depth = frames[4]
    region = np.s_[2:10, 2:10]
    color[region] = 255
    depth[region] = 2
    _, target = create_target(frames)
    assert np.isfinite(target).mean() > 0.6
    assert np.isnan(target[region]).all()


@pytest.mark.parametrize("motion", ["pan", "approach_without_texture"])
def test_moving_camera_gets_withheld_pixels_as_target(motion):
    frames = create_stationary_frames()
    if motion == "pan":
        frames = [(np.roll(color, 3 * index, 1), depth) for index, (color, depth) in enumerate(frames)]
    else:
        frames = [(0 * color, depth * (1 - 0.005 * index)) for index, (color, depth) in enumerate(frames)]
    depth, target = create_target(frames)
    withheld = np.isfinite(target)
    assert 0.02 < withheld.mean() < 0.15
    assert np.isnan(depth[withheld]).all()
    np.testing.assert_array_equal(np.where(withheld, target, depth), frames[4][1])


@pytest.mark.parametrize("depth_size", [32, 128])
def test_recorded_crop_aligns_input_and_target(depth_size):
    [frame] = prepare_recorded_frames(create_stationary_frames(), 256 / depth_size, [4])
    color, depth, target = sample_recorded_crop(np.random.default_rng(0), frame, 256)
    assert (color.shape, depth.shape, target.shape) == ((256, 256, 3), (depth_size, depth_size), (256, 256))
    assert np.nanmax(np.abs(resize_nearest(depth, target.shape) / target - 1)) < 6 * NOISE_LEVEL


def test_validation_frames_contribute_to_no_training_target(tmp_path):
    frames = create_stationary_frames(5)
    write_scale_factor(tmp_path, 2)

    def load_recording():
        for index, (color, depth) in enumerate(frames):
            write_color(tmp_path / f"color/{index}.png", color)
            write_depth(tmp_path / f"depth/{index}.png", depth)
        return load_data(DataSources([tmp_path]), use_recordings=True, split_recordings=True)

    first = load_recording()
    frames[4] = (frames[4][0], frames[4][1] * 1.001)
    second = load_recording()
    assert (len(first.recorded_frames), len(first.validation_frames), first.datasets) == (4, 1, [])
    for before, after in zip(first.recorded_frames, second.recorded_frames):
        assert np.isfinite(before.temporal_median).mean() > 0.7
        np.testing.assert_array_equal(before.temporal_median, after.temporal_median)
