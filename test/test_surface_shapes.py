"""Flattening must not round off low steps, corners and spheres, nor push them back."""

import cv2
import numpy as np
import pytest
from scenes import add_depth_noise

from hcgnet_ros.evaluation.baselines import upsample_nearest
from hcgnet_ros.geometry.camera import Camera, Transform
from hcgnet_ros.offline.sample_scene import Box, Sphere, render_objects

CAMERA = Camera.from_focal_length(320, 240, 400)
GRAY = (150, 150, 150)
SCALE_FACTORS = [1, 1.9, 3, 4]


def create_pitched_pose(degrees):
    half = np.radians(-degrees) / 2
    return Transform.from_quaternion((0, 0, 0), (np.sin(half), 0, 0, np.cos(half)))


def create_floor(height, start=0.01, end=30):
    return Box((-30, height, start), (30, 30, end), GRAY)


def upsample_scene(upsampler, objects, pose, scale_factor, dark=False):
    """Return the output, the upsampled input and the ground truth."""
    color, true_depth = render_objects(CAMERA, pose, objects)
    depth = add_depth_noise(
        render_objects(CAMERA.resize(round(320 / scale_factor), round(240 / scale_factor)), pose, objects)[1]
    )
    return upsampler(color * (not dark), depth), upsample_nearest(color, depth), true_depth


def compute_heights(depth, pose, camera_height):
    return camera_height - depth * np.tensordot(pose.matrix[1, :3], CAMERA.compute_pinhole_rays(), 1)


def erode_mask(mask, pixels):
    return cv2.erode(mask.astype(np.uint8), np.ones((2 * round(pixels) + 1,) * 2)) > 0


@pytest.mark.parametrize("scale_factor", SCALE_FACTORS)
@pytest.mark.parametrize("dark", [False, True])
@pytest.mark.parametrize(
    "obstacle", [create_floor(0.78, 1.15), Box((-0.06, 0.78, 1.1), (0.06, 1, 1.22), GRAY)], ids=["step", "box"]
)
def test_low_step_keeps_its_height(upsampler, obstacle, scale_factor, dark):
    pose = create_pitched_pose(35)
    actual, _, expected = (
        compute_heights(image, pose, 0.8)
        for image in upsample_scene(upsampler, [create_floor(0.8), obstacle], pose, scale_factor, dark)
    )
    top, ground = erode_mask(expected > 0.0199, scale_factor), erode_mask(expected < 0.0001, scale_factor)
    rim = top & ~erode_mask(top, 4)
    assert np.median(actual[top]) == pytest.approx(0.02, abs=0.001)
    assert np.quantile(actual[rim], 0.05) > 0.016
    assert np.quantile(np.abs(actual[ground]), 0.999) < 0.004


@pytest.mark.parametrize("scale_factor", SCALE_FACTORS)
@pytest.mark.parametrize("degrees", [30, 42])
def test_descending_stairs_are_as_accurate_as_input(upsampler, scale_factor, degrees):
    stairs = [create_floor(1 + 0.17 * step, end=1.1 + 0.28 * step) for step in range(16)] + [create_floor(3.7)]
    *outputs, true_depth = upsample_scene(upsampler, stairs, create_pitched_pose(degrees), scale_factor)
    output_accuracy, baseline = (np.mean(np.abs(image / true_depth - 1) < 0.02) for image in outputs)
    assert output_accuracy >= baseline - 0.02


@pytest.mark.parametrize("scale_factor", SCALE_FACTORS)
@pytest.mark.parametrize("outward", [False, True])
def test_corner_stays_sharp(upsampler, scale_factor, outward):
    pose = Transform.from_quaternion((0, 0, 0), (0, np.sin(np.pi / 8), 0, np.cos(np.pi / 8)))
    walls = [Box((1, -9, -9), (9, 9, 9), GRAY), Box((-9, -9, 1), (9, 9, 9), GRAY)]
    actual, _, true_depth = upsample_scene(
        upsampler, [Box((1, -9, 1), (30, 9, 30), GRAY)] if outward else walls, pose, scale_factor
    )
    assert np.abs(np.mean(actual - true_depth, 0)).max() < 0.004


@pytest.mark.parametrize("scale_factor", SCALE_FACTORS)
@pytest.mark.parametrize("radius", [0.04, 0.2])
def test_sphere_keeps_its_curvature(upsampler, scale_factor, radius):
    objects = [Sphere((0, 0, 1.5), radius, (200, 80, 60)), Box((-9, -9, 2.5), (9, 9, 3), GRAY)]
    actual, baseline, true_depth = upsample_scene(upsampler, objects, Transform(), scale_factor)
    cap, ball = true_depth < 1.5 - 0.8 * radius, erode_mask(true_depth < 2, scale_factor)
    assert abs(np.mean((actual - true_depth)[cap])) < (
        0.002 if scale_factor < 3 else 0.005
    )  # The input noise is 0.003.
    if radius > 0.1:
        assert np.abs(actual - true_depth)[ball].mean() < np.abs(baseline - true_depth)[ball].mean()
