"""The sensor protocol: scores upsampling at any scale factor on a fixed statistical sensor model."""

import math
from collections.abc import Iterable, Mapping

import cv2
import numpy as np

from hcgnet_ros.data.statistical_camera import (
    SimulatedDepth,
    compute_footprint_statistics,
    compute_occlusion_mask,
    resample_depth,
)
from hcgnet_ros.evaluation.metrics import (
    Metrics,
    UpsampleFunction,
    average_metrics,
    compute_mean,
    compute_percent,
    find_flying_pixels,
)
from hcgnet_ros.utils.resize import resize_nearest
from hcgnet_ros.utils.types import DepthImage, RgbImage
from hcgnet_ros.utils.units import INLIER_TOLERANCE

_BASELINE_M = 0.05


def simulate_protocol_sensor(rng: np.random.Generator, ground_truth: DepthImage, scale_factor: float) -> SimulatedDepth:
    """Downsample `ground_truth` with the protocol's sensor model.

    At depth edges, 30 % of the pixels are mixed and 30 % are invalid. Noise is 0.2 %, and 1 % of all pixels are
    invalid. The sensor returns nothing in the occlusion shadows of a 5 cm baseline and in three random ellipses.
    """
    height, width = ground_truth.shape
    shape = (round(height / scale_factor), round(width / scale_factor))
    focal_length_px = 0.8 * width
    edge_random = rng.random(shape)
    noise = rng.standard_normal(shape)
    depth = resample_depth(ground_truth, shape)
    mean_depth, relative_stddev = compute_footprint_statistics(ground_truth, shape)
    is_edge = (relative_stddev > INLIER_TOLERANCE) & (depth > 0)
    depth = np.where(is_edge & (edge_random < 0.3), mean_depth, depth) * (1 + 0.002 * noise)

    occlusion_mask_hr = compute_occlusion_mask(ground_truth, focal_length_px * _BASELINE_M).astype(np.uint8)
    for _ in range(3):
        center = rng.random(2) * (width, height)
        axes = rng.uniform(0.04, 0.16, 2) * focal_length_px
        cv2.ellipse(occlusion_mask_hr, (center.tolist(), axes.tolist(), rng.uniform(0, 180)), (1,), cv2.FILLED)
    occlusion_mask_lr = resize_nearest(occlusion_mask_hr, shape) > 0
    depth[occlusion_mask_lr | (is_edge & (edge_random > 0.7)) | (rng.random(shape) < 0.01)] = np.nan
    return SimulatedDepth(np.round(depth, 3).astype(np.float32), occlusion_mask_lr, occlusion_mask_hr > 0)


def compute_sensor_metrics(output: DepthImage, ground_truth: DepthImage, simulated: SimulatedDepth) -> Metrics:
    """Score one (H, W) output that was computed from `simulated.depth`."""
    radius = math.ceil(ground_truth.shape[1] / simulated.depth.shape[1] - 0.05)  # One depth pixel, in output pixels
    has_ground_truth = ground_truth > 0
    has_output = output > 0
    error = np.abs(output - ground_truth)
    is_outlier = error > INLIER_TOLERANCE * ground_truth
    is_occluded = resize_nearest(simulated.occlusion_mask_lr.view(np.uint8), output.shape) > 0
    near_measurement = cv2.dilate((simulated.depth > 0).view(np.uint8), np.ones((5, 5), np.uint8))
    kernel = np.ones((4 * radius + 1, 4 * radius + 1), np.uint8)
    zero_filled = np.nan_to_num(ground_truth)
    is_flat = cv2.dilate(zero_filled, kernel) < (1 + 0.01 * radius) * cv2.erode(zero_filled, kernel)
    return {
        "wrong": compute_percent(is_outlier | (~has_output & ~is_occluded), has_ground_truth),
        "flying": compute_percent(find_flying_pixels(output, ground_truth, radius), has_ground_truth & has_output),
        "grown": compute_percent(is_outlier & (output < ground_truth), has_ground_truth & is_occluded),
        "invented": compute_percent(has_output, resize_nearest(near_measurement, output.shape) == 0),
        "mae_mm": 1000 * compute_mean(error[has_ground_truth & has_output]),
        "flat_mm": 1000 * compute_mean(error[is_flat & has_output & ~is_occluded]),
    }


def evaluate_sensor_protocol(
    methods: Mapping[str, UpsampleFunction], scenes: Iterable[tuple[RgbImage, DepthImage]], scale_factor: float
) -> dict[str, Metrics]:
    """Return each method's metrics, averaged over `scenes`, which are cropped to a multiple of an integer scale."""
    rng = np.random.default_rng(round(10 * scale_factor))
    multiple = int(scale_factor) if scale_factor == int(scale_factor) else 1
    results: dict[str, list[Metrics]] = {name: [] for name in methods}
    for color, ground_truth in scenes:
        height, width = (size - size % multiple for size in ground_truth.shape)
        color = np.ascontiguousarray(color[:height, :width])
        ground_truth = np.ascontiguousarray(ground_truth[:height, :width])
        simulated = simulate_protocol_sensor(rng, ground_truth, scale_factor)
        for name, upsample in methods.items():
            results[name].append(compute_sensor_metrics(upsample(color, simulated.depth), ground_truth, simulated))
    return {name: average_metrics(frames) for name, frames in results.items()}
