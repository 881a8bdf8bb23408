"""Classical upsampling baselines. Each maps (H, W, 3) RGB and (h, w) meters with NaN to (H, W) meters."""

from itertools import product

import cv2
import numpy as np

from hcgnet_ros.utils.resize import resize_nearest
from hcgnet_ros.utils.types import Array, DepthImage, RgbImage

_SPATIAL_SIGMA = 0.5  # Depth pixels
_COLOR_SIGMA = 15.0  # 8-bit levels
_BILATERAL_DIAMETER_PX = 19


def upsample_nearest(color: RgbImage, depth: DepthImage) -> DepthImage:
    """Repeat each depth pixel."""
    return resize_nearest(depth, color.shape)


def upsample_bilinear(color: RgbImage, depth: DepthImage) -> DepthImage:
    """Interpolate bilinearly between the valid depth pixels."""
    size = color.shape[1::-1]
    return _normalize_sum(cv2.resize(np.nan_to_num(depth), size), cv2.resize((depth > 0).astype(np.float32), size))


def upsample_joint_bilateral(color: RgbImage, depth: DepthImage) -> DepthImage:
    """Average the nearest 3x3 depth pixels, weighted by distance and color similarity."""
    y = (np.arange(color.shape[0]) + 0.5) * depth.shape[0] / color.shape[0]
    x = (np.arange(color.shape[1]) + 0.5) * depth.shape[1] / color.shape[1]
    offset_y = (y % 1 - 0.5).astype(np.float32)[:, None]
    offset_x = (x % 1 - 0.5).astype(np.float32)
    guide = color.astype(np.float32)
    mean_colors = np.pad(cv2.resize(guide, depth.shape[::-1], interpolation=cv2.INTER_AREA), ((1, 1), (1, 1), (0, 0)))
    padded_depth = np.pad(np.nan_to_num(depth), 1)
    depth_sum, weight_sum = np.zeros((2, *color.shape[:2]), np.float32)
    for dy, dx in product((-1, 0, 1), repeat=2):
        neighbors = np.ix_(y.astype(int) + 1 + dy, x.astype(int) + 1 + dx)
        spatial_term = ((offset_y - dy) ** 2 + (offset_x - dx) ** 2) / (2 * _SPATIAL_SIGMA**2)
        color_term = np.minimum(np.square(guide - mean_colors[neighbors]).mean(2) / (2 * _COLOR_SIGMA**2), 20)
        weight = np.exp(-spatial_term - color_term) * (padded_depth[neighbors] > 0)
        depth_sum += weight * padded_depth[neighbors]
        weight_sum += weight
    return _normalize_sum(depth_sum, weight_sum)


def apply_bilateral_filter(color: RgbImage, depth: DepthImage) -> DepthImage:
    """Upsample by repetition and filter the log depth: the strongest classical baseline on real camera frames."""
    log_depth = np.log(upsample_nearest(color, depth))
    filtered = cv2.bilateralFilter(
        np.nan_to_num(log_depth, nan=-9),
        _BILATERAL_DIAMETER_PX,
        sigmaColor=0.012,
        sigmaSpace=_BILATERAL_DIAMETER_PX / 3,
    )
    return np.where(np.isnan(log_depth), np.float32(np.nan), np.exp(filtered))


def _normalize_sum(depth_sum: Array, weight_sum: Array) -> DepthImage:
    return np.divide(depth_sum, weight_sum, out=np.full(depth_sum.shape, np.nan, np.float32), where=weight_sum > 0)


BASELINES = {"nearest": upsample_nearest, "bilinear": upsample_bilinear, "joint_bilateral": upsample_joint_bilateral}
