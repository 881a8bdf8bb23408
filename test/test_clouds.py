"""Both clouds keep every obstacle."""

import numpy as np
import pytest
import torch
from scenes import noisy, texture

from hcgnet_ros.camera.calibration import Camera, Transform
from hcgnet_ros.camera.cloud import Projection
from hcgnet_ros.camera.obstacles import obstacle_points
from hcgnet_ros.measure.voxels import marking, rendered_run
from hcgnet_ros.offline.sample import Box, render_things

pytestmark = pytest.mark.compatibility

LENS = Camera.centred(163, 122, 150)


@pytest.mark.parametrize("stride", [1, 2, 4, 7])
def test_each_point_is_the_nearest_pixel_of_its_block(stride):
    rng, color = np.random.default_rng(0), texture(*LENS.shape)
    depth = np.where(rng.random(LENS.shape) < 0.7, np.nan, rng.uniform(1, 3, LENS.shape)).astype(np.float32)
    cloud = Projection(LENS, stride)(torch.from_numpy(depth), torch.from_numpy(color)).numpy().view(np.float32)
    padded = np.pad(depth, [(0, -size % stride) for size in depth.shape], constant_values=np.nan)
    blocks = padded.reshape(len(cloud), stride, -1, stride)
    np.testing.assert_array_equal(cloud[..., 2], np.fmin.reduce(blocks, (1, 3)))
    points = cloud[np.isfinite(cloud[..., 2])]
    x, y, _ = (LENS.matrix @ (points[:, :3] / points[:, 2:3]).T).round().astype(int)
    np.testing.assert_array_equal(depth[y, x], points[:, 2])
    np.testing.assert_array_equal(points.view(np.uint8)[:, 14:11:-1], color[y, x])


def voxels(points, side=0.05):
    return list(map(tuple, np.floor(points / np.float32(side)).astype(int)))


@pytest.mark.parametrize("side", [0.02, 0.05, 0.3])
def test_one_measured_point_in_each_voxel(side):
    floor = Box((-20, 0.4, 0.1), (20, 1, 9), (0, 0, 0))
    depth = noisy(render_things(LENS, Transform(), [floor, Box((-20, -20, 5), (20, 20, 6), (0, 0, 0))])[1])
    measured, points = (LENS.rays() * depth).reshape(3, -1).T, obstacle_points(depth, LENS, side)
    assert set(map(tuple, points)) <= set(map(tuple, measured))
    assert len(set(voxels(points, side))) == len(points) >= 0.97 * len(set(voxels(measured, side)))


def test_poles_and_cables_stay_and_phantoms_go():
    depth = np.full(LENS.shape, 3, np.float32)
    depth[:, 20] = depth[np.arange(100), np.arange(100) + 30] = 1  # A pole, and a cable at 45 degrees
    depth[80:, 40:60], depth[80:, 60] = 1, 2  # A box, and its flying pixels
    depth[10, 150], depth[30, 150:153] = 0.3, (-np.inf, np.inf, 3e38)
    points = obstacle_points(depth, LENS, 0.05)
    assert set(points[:, 2].tolist()) == {1, 3}
    assert set(voxels(points[points[:, 2] == 1])) == set(voxels((LENS.rays() * depth)[:, depth == 1].T))
    assert obstacle_points(depth, LENS, 0.05, most=2)[:, 2].max() == 1
    assert obstacle_points(depth * np.nan, LENS, 0.05).shape == (0, 3)


def test_a_rendered_run_marks_the_raw_clouds_obstacles_and_few_of_its_phantoms():
    found = marking(rendered_run(frames=6))
    assert found["obstacles_percent"] > 99
    assert found["phantoms_percent"] < 10
