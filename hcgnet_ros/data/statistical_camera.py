"""A statistical depth camera model: random edge artifacts, noise, dropouts and occlusion shadows on exact depth."""

from typing import NamedTuple

import cv2
import numpy as np
import torch
from numpy.random import Generator

from hcgnet_ros.data.random_utils import sample_log_uniform, sample_smooth_noise, sample_white_noise
from hcgnet_ros.geometry.camera import Camera, Transform
from hcgnet_ros.geometry.registration import Registration
from hcgnet_ros.utils.resize import resize_image, resize_nearest
from hcgnet_ros.utils.types import Array, DepthImage, RgbImage

_BASIC_NOISE_PROBABILITY = 0.7  # With artifacts in every sample, the network would also smooth a good camera's depth.
_EXTREME_EDGE_FRACTIONS = ((0, 0), (0, 0.5), (0, 1), (1, 0))  # Of the edge pixels: mixed, and dropped


class SimulatedDepth(NamedTuple):
    """A camera's depth image, and the occlusion shadows and large holes in which invalid output is correct."""

    depth: DepthImage  # (h, w)
    occlusion_mask_lr: Array  # (h, w)
    occlusion_mask_hr: Array  # At the size of the ground truth


def resize_mask(mask: Array, shape: tuple[int, ...]) -> Array:
    """Resize a Boolean or uint8 mask to a Boolean mask of `shape`."""
    return resize_nearest(mask.view(np.uint8), shape) > 0


def resample_depth(depth: DepthImage, shape: tuple[int, ...]) -> DepthImage:
    """Return the depth at the pixel centers of `shape`, interpolated within a surface but never across an edge."""
    nearest = resize_nearest(depth, shape)
    linear = resize_image(depth, shape, cv2.INTER_LINEAR)
    return np.where(np.abs(linear - nearest) < 0.005 * nearest, linear, nearest)


def compute_footprint_statistics(depth: DepthImage, shape: tuple[int, ...]) -> tuple[DepthImage, Array]:
    """Return the mean of the valid depth within each pixel of `shape`, and its relative standard deviation."""
    zero_filled = np.nan_to_num(depth)
    coverage = np.maximum(resize_image((zero_filled > 0).astype(np.float32), shape, cv2.INTER_AREA), 1e-6)
    mean = resize_image(zero_filled, shape, cv2.INTER_AREA) / coverage
    mean_square = resize_image(zero_filled * zero_filled, shape, cv2.INTER_AREA) / coverage
    return mean, np.sqrt(np.maximum(mean_square - mean * mean, 0)) / np.maximum(mean, 1e-6)


def compute_occlusion_mask(depth: DepthImage, focal_baseline: float) -> Array:
    """Return the pixels that are occluded for a sensor to the left. `focal_baseline` is the disparity at 1 m."""
    columns = np.arange(depth.shape[1], dtype=np.float32) + focal_baseline / depth
    return np.asarray(np.fmax.accumulate(columns, axis=1) > columns + 0.5)


def sample_occlusion_mask(rng: Generator, depth: DepthImage, focal_baseline: float) -> Array:
    """Return the pixels that are occluded for a sensor on a random side."""
    quarter_turns = int(rng.choice(4, p=(0.42, 0.08, 0.42, 0.08)))
    mask = compute_occlusion_mask(np.rot90(depth, quarter_turns), focal_baseline)
    return np.ascontiguousarray(np.rot90(mask, -quarter_turns))


def apply_sensor_noise(
    rng: Generator, color: RgbImage, ground_truth: DepthImage, shape: tuple[int, int]
) -> SimulatedDepth:
    """Return a random camera's depth image of `shape`, registered to `color`."""
    subsampled = ground_truth[::8, ::8]
    median_depth = float(np.nanmedian(subsampled)) if np.isfinite(subsampled).any() else 1.0
    focal_baseline = sample_log_uniform(rng, 4, 70) * median_depth
    is_basic = rng.random() < _BASIC_NOISE_PROBABILITY
    no_return = _sample_no_return_mask(rng, color, ground_truth, is_basic).view(np.uint8)
    # A hole under three depth pixels wide is a dropout, which the network should fill.
    width = round(1.5 * ground_truth.shape[1] / shape[1]) * 2 + 1
    occluded: Array = cv2.morphologyEx(no_return, cv2.MORPH_OPEN, np.ones((width, width), np.uint8)) > 0
    if not is_basic and rng.random() < 0.2:
        return _simulate_registration(rng, ground_truth, occluded, shape, focal_baseline, median_depth)
    if rng.random() < 0.8:
        occluded |= sample_occlusion_mask(rng, ground_truth, focal_baseline)
    occluded_lr = resize_mask(occluded, shape)
    depth = (_apply_basic_noise if is_basic else _apply_artifacts)(rng, ground_truth, shape)
    depth[occluded_lr | resize_mask(no_return, shape)] = np.nan
    return SimulatedDepth(depth, occluded_lr, occluded)


def _simulate_registration(
    rng: Generator,
    ground_truth: DepthImage,
    occluded: Array,
    shape: tuple[int, int],
    focal_baseline: float,
    median_depth: float,
) -> SimulatedDepth:
    """Measure from a depth camera beside the color camera, and register the result as the pipeline does."""
    height, width = ground_truth.shape
    focal_length = 500.0
    cpu = torch.device("cpu")
    baseline = min(focal_baseline, 30 * median_depth) / focal_length * int(rng.choice((-1, 1)))
    depth_to_color = Transform((baseline, baseline * rng.normal(0, 0.1), 0.0))
    color_camera = Camera(width, height, focal_length, focal_length, width / 2, height / 2)
    # The shifted principal point keeps the same region of the scene in view.
    shifted_cx = width / 2 + focal_length * baseline / median_depth
    depth_camera = Camera(width, height, focal_length, focal_length, shifted_cx, height / 2)
    warp_to_depth_camera = Registration(color_camera, depth_camera, depth_to_color.inverse(), cpu)
    warped = warp_to_depth_camera(torch.from_numpy(np.where(occluded, np.float32(np.nan), ground_truth))).numpy()

    native_shape = (max(2, shape[0] + int(rng.integers(-1, 2))), max(2, shape[1] + int(rng.integers(-1, 2))))
    native_camera = depth_camera.resize(*native_shape[::-1])
    register = Registration(native_camera, color_camera.resize(*shape[::-1]), depth_to_color, cpu)
    depth = register(torch.from_numpy(_apply_artifacts(rng, warped, native_shape))).numpy()
    noiseless = register(torch.from_numpy(resize_nearest(warped, native_shape))).numpy()
    mirror = np.s_[:, :: -1 if baseline > 0 else 1]
    occluded = occluded | compute_occlusion_mask(ground_truth[mirror], focal_length * abs(baseline))[mirror]
    return SimulatedDepth(depth, np.isnan(noiseless) & np.isnan(depth), occluded)


def _sample_no_return_mask(rng: Generator, color: RgbImage, ground_truth: DepthImage, is_basic: bool) -> Array:
    mask = np.zeros(ground_truth.shape, bool)
    if rng.random() < 0.25:  # Glare, or the border of the field of view
        mask |= sample_smooth_noise(rng, mask.shape, sample_log_uniform(rng, 25, 200)) > rng.uniform(0.6, 1.6)
    if is_basic:
        return mask
    if rng.random() < 0.08:  # Dark surfaces
        brightness = cv2.blur(color[..., 1], (3, 3))
        mask |= brightness < np.quantile(brightness[::4, ::4], rng.uniform(0.03, 0.3))
    if rng.random() < 0.08:  # Out of range
        row, column = (int(rng.integers(size)) for size in ground_truth.shape)
        limit = ground_truth[row, column]
        mask |= ground_truth > 1.1 * limit if rng.random() < 0.7 else ground_truth < limit / 1.1
    return mask


def _apply_basic_noise(rng: Generator, ground_truth: DepthImage, shape: tuple[int, int]) -> DepthImage:
    """Model a good time-of-flight camera in good conditions."""
    mean, deviation = compute_footprint_statistics(ground_truth, shape)
    is_edge = deviation > sample_log_uniform(rng, 0.012, 0.035)
    depth = _corrupt_edges(rng, resample_depth(ground_truth, shape), mean, is_edge, *rng.uniform(0.1, 0.48, 2))
    depth[rng.random(shape) < rng.uniform(0, 0.02)] = np.nan
    return depth * (1 + sample_log_uniform(rng, 0.001, 0.004) * sample_white_noise(rng, shape))


def _corrupt_edges(
    rng: Generator, depth: DepthImage, mean: DepthImage, is_edge: Array, mixed_fraction: float, dropped_fraction: float
) -> DepthImage:
    """Turn some edge pixels into flying pixels, at the footprint's `mean`, and invalidate others."""
    random_values = rng.random(depth.shape)
    depth = np.where(is_edge & (random_values < mixed_fraction) & (depth > 0), mean, depth)
    depth[is_edge & (random_values > 1 - dropped_fraction)] = np.nan
    return depth


def _apply_artifacts(rng: Generator, ground_truth: DepthImage, shape: tuple[int, int]) -> DepthImage:
    depth = _add_noise(rng, _downsample_with_edge_artifacts(rng, ground_truth, shape))
    if rng.random() < 0.8:
        depth[rng.random(shape) < sample_log_uniform(rng, 0.002, 0.04)] = np.nan
    if rng.random() < 0.15:
        depth[sample_smooth_noise(rng, shape, rng.uniform(1.5, 3)) > rng.uniform(1.6, 2.4)] = np.nan
    if rng.random() < 0.15:  # Speckle from dust and phase wrapping
        speckle = rng.random(shape) < sample_log_uniform(rng, 0.001, 0.01)
        depth[speckle] *= np.exp(rng.uniform(-2.5, 0.7, int(speckle.sum())))
    return depth


def _downsample_with_edge_artifacts(rng: Generator, ground_truth: DepthImage, shape: tuple[int, int]) -> DepthImage:
    scale_factor = ground_truth.shape[1] / shape[1]
    selector = rng.random()
    if selector < 0.08:  # The irregular foreground fattening of stereo and structured light
        width = max(2, round(scale_factor * rng.uniform(0.5, 2)))
        fattened = cv2.erode(np.nan_to_num(ground_truth, nan=1e6), np.ones((width, width), np.uint8))
        is_affected = sample_smooth_noise(rng, ground_truth.shape, 2 * scale_factor) > rng.uniform(-1, 0.5)
        ground_truth = np.where(is_affected & (fattened < 0.95 * ground_truth), fattened, ground_truth)
    depth = resample_depth(ground_truth, shape)
    mean, deviation = compute_footprint_statistics(ground_truth, shape)
    mean[np.isnan(depth)] = np.nan
    if selector > 0.93:  # A phone's LiDAR blurs every edge.
        blurred = cv2.GaussianBlur(mean, (3, 3), rng.uniform(0.2, 0.7))
        return np.where(np.isnan(blurred), mean, blurred)

    is_edge = deviation > sample_log_uniform(rng, 0.01, 0.04)
    fractions = rng.dirichlet((1.5, 1.5, 2))[:2] if selector > 0.45 else _EXTREME_EDGE_FRACTIONS[rng.integers(4)]
    if scale_factor < 1.5 and rng.random() < 0.3:  # The footprint is wider than a ground truth pixel.
        blurred = cv2.GaussianBlur(mean, (3, 3), 0.5)
        is_mixed = np.abs(blurred - mean) > 0.01 * mean
        is_edge |= is_mixed
        mean = np.where(is_mixed, blurred, mean)
    return _corrupt_edges(rng, depth, mean, is_edge, *fractions)


def _add_noise(rng: Generator, depth: DepthImage) -> DepthImage:
    level = sample_log_uniform(rng, 0.0008, 0.004) if rng.random() < 0.7 else sample_log_uniform(rng, 0.0001, 0.012)
    noise = sample_white_noise(rng, depth.shape)
    if rng.random() < 0.2:
        noise = 0.6 * noise + 0.8 * sample_smooth_noise(rng, depth.shape, rng.uniform(1.5, 4))
    depth = depth * (1 + level * noise)
    if rng.random() < 0.12:  # The disparity quantization of structured light
        step = sample_log_uniform(rng, 0.002, 0.015)
        depth = np.exp(np.rint(np.log(depth) / step) * step)
    return depth
