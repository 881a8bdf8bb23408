"""Closes the holes that lie inside one smooth surface. It runs on the CPU, for a `fill_reach` above 2."""

import math

import cv2
import numpy as np

from hcgnet_ros.utils.types import Array, DepthImage, RgbImage

FILLED_CONFIDENCE = 0.5
_BORDER_WIDTH = 3  # Depth pixels
# The border must lie on the fitted surface: this fraction of it, within this relative inverse depth.
_MIN_BORDER_INLIER_FRACTION = 0.95
_FIT_TOLERANCE = 0.025
# The surface must continue around the hole: this fraction of a band as wide as the hole's radius, within this ratio.
_MIN_CONTINUATION_FRACTION = 0.7
_SAME_OBJECT_RATIO = 1.25
# A hole pixel matches if this fraction of the border has its color, and this fraction of the hole must match.
_MIN_BORDER_COLOR_FRACTION = 0.12
_MIN_MATCHING_FRACTION = 0.6
_SAME_COLOR_DISTANCE = 27  # Gray levels, summed over the channels
_PALETTE_SIZE = 64


def fill_enclosed_holes(depth: DepthImage, color: RgbImage, scale_factor: float) -> DepthImage:
    """Return `depth` with its enclosed holes closed. `color` has its size, `scale_factor` times the input depth's."""
    holes = np.isnan(depth).view(np.uint8)
    _, labels, boxes, _ = cv2.connectedComponentsWithStats(holes, connectivity=4)
    border_width = math.ceil(_BORDER_WIDTH * scale_factor)

    def select_hole(label: int, margin: int) -> tuple[tuple[slice, slice], Array, Array]:
        """Return a region of the image, and in it the masks of the hole and of a band of `margin` pixels around it."""
        left, top, columns, rows, _ = boxes[label]
        region = np.s_[max(top - margin, 0) : top + rows + margin, max(left - margin, 0) : left + columns + margin]
        hole = labels[region] == label
        return region, hole, ~hole & (cv2.distanceTransform((~hole).view(np.uint8), cv2.DIST_C, 3) <= margin)

    proposed = depth.copy()
    color_matches: dict[int, Array] = {}
    open_labels = {*labels[[0, -1]].ravel(), *labels[:, [0, -1]].ravel()}
    for label in set(range(1, len(boxes))) - open_labels:
        region, hole, band = select_hole(label, border_width)
        border = band & (labels[region] == 0)
        if (surface := _fit_surface(depth[region], border)) is not None:
            proposed[region][hole] = surface[hole]
            color_matches[label] = _match_border_colors(color[region], hole, border)

    filled = depth.copy()
    distance_to_border = cv2.distanceTransform(holes, cv2.DIST_L2, 3)
    for label, matches in color_matches.items():
        region, hole, _ = select_hole(label, 0)
        region, hole, band = select_hole(label, border_width + int(distance_to_border[region][hole].max()))
        # Around an opening, such as a handle's, the surface ends within less than the opening's radius.
        inside = proposed[region][hole]
        outside = proposed[region][band]
        continues = (outside > inside.min() / _SAME_OBJECT_RATIO) & (outside < inside.max() * _SAME_OBJECT_RATIO)
        if continues.mean() >= _MIN_CONTINUATION_FRACTION and matches.mean() >= _MIN_MATCHING_FRACTION:
            filled[region][hole] = np.where(matches, inside, np.nan)
    return filled


def _fit_surface(depth: DepthImage, border: Array) -> DepthImage | None:
    """Return a quadric in inverse depth through the whole `border`, or None, as for a shadow between two surfaces."""
    y, x = np.indices(depth.shape) / max(depth.shape) - 0.5
    terms = np.dstack([np.ones_like(y), y, x, y * y, y * x, x * x])
    inverse_depth = 1 / depth[border]
    median = np.median(inverse_depth)
    is_near_median = (inverse_depth < _SAME_OBJECT_RATIO * median) & (inverse_depth * _SAME_OBJECT_RATIO >= median)
    # A few background pixels must not bend the fit.
    used = is_near_median if is_near_median.mean() >= _MIN_BORDER_INLIER_FRACTION else slice(None)
    fitted = terms @ np.linalg.lstsq(terms[border][used], inverse_depth[used], rcond=None)[0]
    error = np.abs(fitted[border] / inverse_depth - 1)
    if np.mean(error < _FIT_TOLERANCE) < _MIN_BORDER_INLIER_FRACTION:
        return None
    # The residual on the border is diffused into the hole, so that there is no seam.
    residual = np.zeros(depth.shape)
    residual[border] = np.where(error < 2 * _FIT_TOLERANCE, inverse_depth - fitted[border], 0)
    total, weight = (cv2.blur(cv2.blur(image, (15, 15)), (15, 15)) for image in (residual, border.astype(float)))
    surface: DepthImage = 1 / np.maximum(fitted + total / (weight + 0.01), inverse_depth.min() / 2)
    return surface


def _match_border_colors(color: RgbImage, hole: Array, border: Array) -> Array:
    """Return, for each pixel of `hole`, whether the border has its color. If not, it may show an unmeasured object."""
    inside = color[hole].astype(np.int16)
    outside = color[border].astype(np.int16)
    palette = outside[np.linspace(0, len(outside) - 1, _PALETTE_SIZE).astype(int)]
    match_count = sum(np.abs(inside - entry).sum(1) < _SAME_COLOR_DISTANCE for entry in palette)
    return np.asarray(match_count >= _MIN_BORDER_COLOR_FRACTION * _PALETTE_SIZE)
