"""The camera protocol: scores depth from real or physically simulated cameras against ground truth."""

import json
import math
from collections.abc import Iterable, Iterator, Mapping
from enum import Enum
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from hcgnet_ros.data.physical_camera import SensorType, simulate_depth_camera
from hcgnet_ros.evaluation.baselines import upsample_nearest
from hcgnet_ros.evaluation.metrics import (
    Metrics,
    UpsampleFunction,
    average_metrics,
    compute_mean,
    compute_normal_error_deg,
    compute_outline_error_px,
    compute_percent,
    find_smooth_pixels,
)
from hcgnet_ros.geometry.camera import Camera, Transform
from hcgnet_ros.io.calibration import read_rig
from hcgnet_ros.io.datasets import open_dataset, read_ground_truth_dataset
from hcgnet_ros.io.images import read_color, read_depth
from hcgnet_ros.utils.errors import InputError
from hcgnet_ros.utils.types import Array, DepthImage, RgbImage
from hcgnet_ros.utils.units import INLIER_TOLERANCE

# The sensor type and scale factor of each simulated camera
SIMULATED_CAMERAS = {
    "tof": (SensorType.TOF, 1.9),
    "tof_module": (SensorType.TOF, 4.5),
    "structured_light": (SensorType.STRUCTURED_LIGHT, 1.0),
    "active_stereo": (SensorType.ACTIVE_STEREO, 1.5),
}
_SIMULATIONS_PER_SCENE = 3
_PLANE_FIT_ITERATIONS = 4
_MAX_PLANE_RESIDUAL = 4.5  # Multiples of the median absolute residual: 3 standard deviations of Gaussian noise


class GroundTruthType(Enum):
    """What the ground truth covers. The values are those of `kind` in case.json."""

    SCENE = "scene"
    OBJECTS = "objects"
    PLANES = "planes"


class EvaluationSample(NamedTuple):
    """(H, W, 3) RGB, registered (h, w) depth and (H, W) ground truth, in meters with NaN for invalid pixels."""

    color: RgbImage
    depth: DepthImage
    ground_truth: DepthImage
    focal_length_px: float | None = None  # None means 0.8 of the width.
    ground_truth_type: GroundTruthType = GroundTruthType.SCENE


def evaluate_camera_protocol(
    methods: Mapping[str, UpsampleFunction], samples: Iterable[EvaluationSample]
) -> dict[str, Metrics]:
    """Return each method's metrics, averaged over `samples`."""
    results: dict[str, list[Metrics]] = {name: [] for name in methods}
    for sample in samples:
        for name, upsample in methods.items():
            results[name].append(compute_camera_metrics(upsample(sample.color, sample.depth), sample))
    return {name: average_metrics(frames) for name, frames in results.items()}


def compute_camera_metrics(output: DepthImage, sample: EvaluationSample) -> Metrics:
    """Score one (H, W) output. A metric that does not apply to the sample is NaN."""
    ground_truth = sample.ground_truth
    height, width = ground_truth.shape
    rays = Camera.from_focal_length(width, height, sample.focal_length_px or 0.8 * width).compute_pinhole_rays()
    input_depth = upsample_nearest(sample.color, sample.depth)
    relative_error = np.abs(output / ground_truth - 1)
    noise_mask = np.isfinite(relative_error)
    if sample.ground_truth_type is not GroundTruthType.PLANES:
        noise_mask &= find_smooth_pixels(ground_truth)
    has_outlines = sample.ground_truth_type is GroundTruthType.OBJECTS
    return {
        "right": compute_percent(relative_error <= INLIER_TOLERANCE, ground_truth > 0),
        "false": compute_percent(relative_error > INLIER_TOLERANCE, ground_truth > 0),
        "noise": 1000 * math.sqrt(compute_mean(np.minimum(relative_error[noise_mask], INLIER_TOLERANCE) ** 2)),
        "normal_deg": compute_normal_error_deg(output, ground_truth, input_depth, rays),
        "outline_px": compute_outline_error_px(output, ground_truth, input_depth) if has_outlines else math.nan,
    }


def find_case_files(directory: Path) -> list[Path]:
    """Return the case.json files of one case, of a group of cases, or of a directory of groups."""
    return sorted(file for pattern in ("", "*/", "*/*/") for file in directory.glob(f"{pattern}case.json"))


def open_sample_groups(
    path: Path, depth_unit: float | None, focal_length_px: float | None
) -> dict[str, Iterator[EvaluationSample]]:
    """Return lazily loaded samples by group name.

    Args:
        path: Case directories; a directory with color/, depth/ and truth/; or a data set for the simulated cameras.
        depth_unit: Meters per stored depth value, or None for the default of the file type.
        focal_length_px: Overrides the focal length in case.json or color.yaml.
    """
    case_files: dict[str, list[Path]] = {}
    for file in find_case_files(path):
        case_files.setdefault(file.parent.resolve().parent.name, []).append(file)
    if case_files:
        return {
            group: (read_case(file, depth_unit, focal_length_px) for file in files)
            for group, files in case_files.items()
        }
    if not focal_length_px and (path / "color.yaml").exists():
        rig = read_rig(path)
        if rig.depth_to_color != Transform():
            raise InputError(f"the depth in {path} is not registered; `hcgnet bag --pairs` writes registered depth")
        focal_length_px = rig.color.fx
    if (path / "truth").is_dir():
        return {
            "real": (
                EvaluationSample(*images, focal_length_px) for images in read_ground_truth_dataset(path, depth_unit)
            )
        }
    readers = open_dataset(path, False, depth_unit).values()
    return {
        camera: _simulate_samples(camera, (read() for read in readers), focal_length_px) for camera in SIMULATED_CAMERAS
    }


def read_case(path: Path, depth_unit: float | None = None, focal_length_px: float | None = None) -> EvaluationSample:
    """Read a case.json and its images, and derive the ground truth that its `kind` calls for."""
    try:
        case = json.loads(path.read_text("utf-8-sig"))
        ground_truth_type = GroundTruthType(case["kind"])
        focal_length_px = focal_length_px or float(case["focal"])
        if not 0 < focal_length_px < math.inf:
            raise InputError(f"focal must be positive, got {focal_length_px}")
        color = read_color(path.parent / case["color"])
        depth = read_depth(path.parent / case["depth"], depth_unit)
        if ground_truth_type is GroundTruthType.PLANES:
            ground_truth = _fit_planes(upsample_nearest(color, depth), case["rectangles"])
        else:
            ground_truth = read_depth(path.parent / case["truth"], depth_unit)
        if ground_truth.shape != color.shape[:2]:
            raise InputError(f"truth has shape {ground_truth.shape}, but color has {color.shape[:2]}")
    except KeyError as error:
        raise InputError(f"{path} has no key {error}") from error
    except (ValueError, TypeError) as error:
        raise InputError(f"{path} is not a valid case: {error}") from error
    if ground_truth_type is GroundTruthType.OBJECTS:
        ground_truth = _add_sensor_bias(ground_truth, upsample_nearest(color, depth))
    return EvaluationSample(color, depth, ground_truth, focal_length_px, ground_truth_type)


def _fit_planes(depth: DepthImage, rectangles: Iterable[Iterable[int]]) -> DepthImage:
    """Return the depth of a robust plane fit in each (left, top, right, bottom) rectangle, and NaN elsewhere."""
    planes = np.full(depth.shape, np.nan, np.float32)
    for left, top, right, bottom in rectangles:
        window = np.s_[top:bottom, left:right]
        inverse_depth = 1 / depth[window].astype(np.float64).ravel()  # Affine in pixel coordinates on a plane
        inliers = np.isfinite(inverse_depth)
        if inliers.sum() < 3:
            raise InputError(f"rectangle {[left, top, right, bottom]} has fewer than 3 valid depth pixels")
        design = np.column_stack([np.argwhere(np.ones(depth[window].shape)), np.ones(inverse_depth.size)])
        for _ in range(_PLANE_FIT_ITERATIONS):
            fit = design @ np.linalg.lstsq(design[inliers], inverse_depth[inliers], rcond=None)[0]
            residual = np.abs(fit - inverse_depth)
            inliers = residual <= _MAX_PLANE_RESIDUAL * np.nanmedian(residual)
        planes[window] = 1 / fit.reshape(depth[window].shape)
    return planes


def _add_sensor_bias(ground_truth: DepthImage, depth: DepthImage) -> DepthImage:
    """Shift each object by the sensor's median error in its interior. An object without measurements becomes NaN."""
    object_mask = (ground_truth > 0).view(np.uint8)
    labels: Array = cv2.connectedComponents(object_mask)[1]
    measured = (cv2.erode(object_mask, np.ones((7, 7), np.uint8)) > 0) & (depth > 0)
    errors = (depth - ground_truth)[measured]
    measured_labels = labels[measured]
    biases = np.full(labels.max() + 1, np.nan, np.float32)
    for label in np.unique(measured_labels):
        biases[label] = np.median(errors[measured_labels == label])
    return np.asarray(ground_truth + biases[labels])


def _simulate_samples(
    camera: str, scenes: Iterable[tuple[RgbImage, DepthImage]], focal_length_px: float | None
) -> Iterator[EvaluationSample]:
    rng = np.random.default_rng(0)
    for color, ground_truth in scenes:
        for _ in range(_SIMULATIONS_PER_SCENE):
            depth = simulate_camera(camera, rng, color, ground_truth)
            yield EvaluationSample(color, depth, ground_truth, focal_length_px)


def simulate_camera(camera: str, rng: np.random.Generator, color: RgbImage, ground_truth: DepthImage) -> DepthImage:
    """Return the registered depth that one of `SIMULATED_CAMERAS` would measure, with random settings and noise."""
    sensor_type, scale_factor = SIMULATED_CAMERAS[camera]
    height, width = (max(1, round(size / scale_factor)) for size in ground_truth.shape)
    return simulate_depth_camera(rng, color, ground_truth, (height, width), sensor_type).depth
