"""Per-frame metrics of an upsampled depth image. docs/commands.md defines each one.

Depth images are (H, W) meters with NaN for invalid pixels. The keys of `Metrics` are the output columns.
"""

import math
from collections.abc import Callable, Sequence
from itertools import product

import cv2
import numpy as np

from hcgnet_ros.utils.types import Array, DepthImage, RgbImage
from hcgnet_ros.utils.units import INLIER_TOLERANCE

Metrics = dict[str, float]
UpsampleFunction = Callable[[RgbImage, DepthImage], DepthImage]

_NORMAL_RADIUS_PX = 2
_MAX_LOG_DEPTH_LAPLACIAN = 0.005
_OUTLINE_BAND_PX = 10
_BACKGROUND_OFFSETS_PX = (14, 18, 22)
_MIN_BACKGROUND_DEPTH_RATIO = 1.08


def compute_percent(mask: Array, population: Array) -> float:
    """Return the percentage of the pixels in `population` that are in `mask`, or 0 if there are none."""
    return 100 * int((mask & population).sum()) / max(int(population.sum()), 1)


def compute_mean(values: Array) -> float:
    """Return the mean, or NaN for an empty array."""
    return float(values.mean()) if values.size else math.nan


def average_metrics(frames: Sequence[Metrics]) -> Metrics:
    """Average each metric over the frames in which it is not NaN."""
    columns = {name: np.array([metrics[name] for metrics in frames]) for name in frames[0]}
    return {name: compute_mean(values[~np.isnan(values)]) for name, values in columns.items()}


def compute_normals(depth: DepthImage, rays: Array) -> Array:
    """Return (3, H, W) unit normals from central differences over 5 pixels. `rays` is (3, H, W) with z = 1."""
    radius = _NORMAL_RADIUS_PX
    points = np.pad(rays * depth, ((0, 0), (radius, radius), (radius, radius)), constant_values=np.nan)
    tangent_x = points[:, radius:-radius, 2 * radius :] - points[:, radius:-radius, : -2 * radius]
    tangent_y = points[:, 2 * radius :, radius:-radius] - points[:, : -2 * radius, radius:-radius]
    normals: Array = np.cross(tangent_x, tangent_y, axis=0)
    return normals / np.sqrt(np.square(normals).sum(0))


def find_smooth_pixels(ground_truth: DepthImage) -> Array:
    """Return the mask of pixels whose 9x9 neighborhood has no crease, depth edge or invalid pixel."""
    has_low_curvature = np.abs(cv2.Laplacian(np.log(ground_truth), -1)) <= _MAX_LOG_DEPTH_LAPLACIAN
    return cv2.erode(has_low_curvature.view(np.uint8), np.ones((9, 9), np.uint8), borderValue=(0,)) > 0


def compute_normal_error_deg(
    output: DepthImage, ground_truth: DepthImage, input_depth: DepthImage, rays: Array
) -> float:
    """Return the mean angle to the true normal, where the surface is smooth and `input_depth` has a normal.

    An invalid output normal counts as 90 degrees, so that removing pixels cannot improve the result.
    """
    expected = compute_normals(cv2.GaussianBlur(ground_truth, (7, 7), 1.5), rays)  # Removes 1 mm quantization steps
    scored = find_smooth_pixels(ground_truth) & np.isfinite(expected[0] + compute_normals(input_depth, rays)[0])
    cosine = np.nan_to_num((compute_normals(output, rays) * expected).sum(0)[scored])
    return compute_mean(np.degrees(np.arccos(cosine.clip(-1, 1))))


def compute_outline_error_px(output: DepthImage, ground_truth: DepthImage, input_depth: DepthImage) -> float:
    """Return the number of bad pixels near the objects' occluding contours, per contour pixel.

    `ground_truth` is valid on the objects only. A pixel is bad if it is on an object and not an inlier, or if it is
    on the background and in the nearest third of the depth range between the object and the background.
    """
    object_mask = np.isfinite(ground_truth)
    contour = object_mask & ~cv2.erode(object_mask.view(np.uint8), np.ones((3, 3), np.uint8)).view(bool)
    if not contour.any():
        return math.nan
    object_depth = ground_truth[contour]
    background_depth = _sample_background_depth(input_depth, object_mask, contour)
    is_occluding = background_depth > _MIN_BACKGROUND_DEPTH_RATIO * object_depth
    bleeding_threshold = object_depth + (background_depth - object_depth) / 3

    distance, labels = cv2.distanceTransformWithLabels(
        np.uint8(1) - contour, cv2.DIST_L2, 5, labelType=cv2.DIST_LABEL_PIXEL
    )
    band = distance <= _OUTLINE_BAND_PX
    contour_index = labels[band] - 1  # Labels count the contour pixels in row-major order, from 1.
    is_inlier = np.abs(output[band] / ground_truth[band] - 1) <= INLIER_TOLERANCE
    is_bad = np.where(object_mask[band], ~is_inlier, output[band] < bleeding_threshold[contour_index])
    return int((is_bad & is_occluding[contour_index]).sum()) / max(int(is_occluding.sum()), 1)


def _sample_background_depth(depth: DepthImage, object_mask: Array, contour: Array) -> Array:
    """Return for each contour pixel the smallest valid depth at `_BACKGROUND_OFFSETS_PX` along its outward normal."""
    gradient_y, gradient_x = np.gradient(cv2.GaussianBlur(object_mask.astype(np.float32), (0, 0), 3))
    magnitude = np.hypot(gradient_y[contour], gradient_x[contour]) + 1e-9
    steps = np.array(_BACKGROUND_OFFSETS_PX)[:, None] / magnitude
    rows, columns = np.nonzero(contour)
    rows = np.rint(rows - steps * gradient_y[contour]).astype(int).clip(0, depth.shape[0] - 1)
    columns = np.rint(columns - steps * gradient_x[contour]).astype(int).clip(0, depth.shape[1] - 1)
    return np.asarray(np.fmin.reduce(depth[rows, columns]))


def find_flying_pixels(output: DepthImage, ground_truth: DepthImage, radius: int) -> Array:
    """Return the mask of outliers that are also outliers to every true depth within `radius` pixels."""
    outliers = np.abs(output - ground_truth) > INLIER_TOLERANCE * ground_truth
    rows, columns = np.nonzero(outliers)
    values = output[outliers]
    padded = np.pad(ground_truth, radius, constant_values=np.nan)
    on_surface = np.zeros(len(values), bool)
    for dy, dx in product(range(2 * radius + 1), repeat=2):
        neighbor = padded[rows + dy, columns + dx]
        on_surface |= np.abs(values - neighbor) <= INLIER_TOLERANCE * neighbor
    outliers[rows, columns] = ~on_surface
    return np.asarray(outliers)
