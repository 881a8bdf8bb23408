"""The two depth estimates of the `realtime` network, and their fusion.

One estimate selects a surface among each pixel's 3x3 depth pixels. The other selects among planes, which are fitted
for each cell and are linear in inverse depth. Distances between cells are in cells.
"""

from collections.abc import Sequence
from functools import reduce
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from hcgnet_ros.models.realtime.cells import (
    CELL_SIZE,
    COLOR_WEIGHT,
    MASKED_LOGIT,
    compute_color_distance,
    exp2_clamped,
    gather_neighbors,
    list_offsets,
    max_over_cell,
    max_over_neighbors,
    sum_over_cell,
    sum_tensors,
    to_positive_scale,
)
from hcgnet_ros.models.realtime.inputs import NEIGHBOR_OFFSETS, NOISE_FLOOR, Window
from hcgnet_ros.utils.image_ops import materialize

FUSION_TOLERANCE = 0.02  # Relative inverse depth. Within this the two estimates blend; beyond it one is selected.
_MAX_RESIDUAL = 0.025  # Log depth
_MAX_BLEND_RANGE = 0.35  # Log depth. Depth pixels farther apart are never blended.
_SURFACE_TOLERANCE = 0.03  # Relative inverse depth
_FIT_RADIUS = 2
_REFIT_DILATIONS = (2, 4, 8, 3, 1)  # The last two smooth the differences that the wide ones leave between neighbors.
_FIT_OUTPUT_SIZES = [(2 * _FIT_RADIUS + 1) ** 2, 5, 9] + [4] * len(_REFIT_DILATIONS)
FIT_OUTPUT_COUNT = sum(_FIT_OUTPUT_SIZES)
_MIN_INVERSE_DEPTH = 1e-9
_EPSILON = 1e-12


class NeighborOutputs(NamedTuple):
    """The per-pixel outputs of `head`, in channel order. They mean the same at any scale factor."""

    spatial_log_weight: Tensor
    color_log_weight: Tensor
    range_log_scale: Tensor
    x_bias: Tensor
    y_bias: Tensor
    background_bias: Tensor
    extreme_bias: Tensor
    residual: Tensor
    confidence_logit: Tensor
    keep_logit: Tensor
    outlier_penalty_scale: Tensor
    midrange_penalty_scale: Tensor


class PlaneOutputs(NamedTuple):
    """The per-pixel outputs of `place_head`, then the first per-cell outputs of `cell_head`, in channel order."""

    plane_blend_logit: Tensor
    use_plane_logit: Tensor  # Positive where a plane wins against the neighbor estimate
    foreground_bias: Tensor
    depth_consistency_weight: Tensor
    color_log_weight: Tensor
    cell_logit: Tensor
    outlier_penalty_scale: Tensor
    use_plane_penalty: Tensor
    filling_penalty: Tensor


PIXEL_OUTPUT_COUNT = 4
CELL_OUTPUT_COUNT = len(PlaneOutputs._fields) - PIXEL_OUTPUT_COUNT


class DepthEstimate(NamedTuple):
    """An estimate for each pixel, in the cell layout."""

    inverse_depth: Tensor  # Undefined where `valid` is false
    valid: Tensor
    confidence_penalty: Tensor
    weights: list[Tensor]  # The unnormalized softmax weight of each candidate, for the loss


class Planes(NamedTuple):
    """One plane for each cell."""

    inverse_depth: Tensor  # At the cell's center, or 0 where there is no plane
    row_slope: Tensor
    column_slope: Tensor


class PlaneFit(NamedTuple):
    """The planes, with the candidates of the first fit, which the loss needs."""

    planes: Planes
    mean_color: list[Tensor]  # The three channels of each plane's surface
    candidates: Tensor  # The inverse depths of the 5x5 cells around each cell
    weights: Tensor  # Their unnormalized softmax weights


class _Centroids(NamedTuple):
    """The means over those pixels of a cell that lie on the surface at its center."""

    inverse_depth: Tensor  # 0 where there is none
    y: Tensor
    x: Tensor
    pixel_fraction: Tensor
    mean_color: list[Tensor]


def blend_one_surface(
    values: Sequence[Tensor], logits: Sequence[Tensor], precision: Tensor
) -> tuple[Tensor, Tensor, list[Tensor]]:
    """Return the softmax-weighted mean of `values`, the weight fraction that it excludes, and the softmax weights.

    Each weight is multiplied by `max(0, 1 - precision * d**2)`, where `d` is the distance to the value with the
    highest logit. This prevents averaging across a depth edge.
    """
    best_logit, best_value = logits[0].detach(), values[0]
    for value, logit in zip(values[1:], logits[1:]):
        best_value = torch.where(logit > best_logit, value, best_value)
        best_logit = torch.maximum(best_logit, logit.detach())
    weights = [exp2_clamped(logit - best_logit) for logit in logits]
    inlier_weights = [
        weight * (1 - precision * (value - best_value).square()).relu() for weight, value in zip(weights, values)
    ]
    inlier_total = sum_tensors(inlier_weights)
    mean = sum_tensors(weight * value for weight, value in zip(inlier_weights, values)) / inlier_total
    return mean, (1 - inlier_total / sum_tensors(weights)).detach(), weights


def aggregate_neighbors(outputs: NeighborOutputs, window: Window) -> DepthEstimate:
    """Estimate each pixel's depth from one surface among its 3x3 depth pixels."""
    spatial_weight = to_positive_scale(outputs.spatial_log_weight)
    color_weight = COLOR_WEIGHT * to_positive_scale(outputs.color_log_weight)
    logits = []
    for (dx, dy), depth, color_distance, valid, spatial_logit in zip(NEIGHBOR_OFFSETS, *window[:4]):
        by_position = spatial_weight * spatial_logit + dx * outputs.x_bias + dy * outputs.y_bias
        by_depth = 4 * depth * (outputs.background_bias + depth * outputs.extreme_bias)
        logits.append(torch.where(valid, by_position + by_depth - color_weight * color_distance, MASKED_LOGIT))
    scale = window.log_depth_scale
    precision = (200 * to_positive_scale(outputs.range_log_scale) + _MAX_BLEND_RANGE**-2) * scale.square()
    depth, outlier_fraction, weights = blend_one_surface(window.normalized_depths, logits, precision)

    # The window's own depth range bounds the residual, so that color cannot emboss a flat wall.
    max_residual = (scale - NOISE_FLOOR).clamp(max=_MAX_RESIDUAL)
    log_depth = window.log_depth_center + depth * scale + outputs.residual.clamp(-1, 1) * max_residual
    midrange = 1 - depth.detach().square()
    penalty = outlier_fraction * (1 + outputs.outlier_penalty_scale) + 0.5 * midrange * outputs.midrange_penalty_scale
    return DepthEstimate(torch.exp(-log_depth), ~window.empty, penalty, weights)


def fit_planes(outputs: Tensor, inverse_depth: Tensor, weight: Tensor, color: Tensor) -> PlaneFit:
    """Fit a plane to each cell, and refit it to ever more of its surface.

    Args:
        outputs: Of `cell_head`, (batch, cell rows, FIT_OUTPUT_COUNT, 1, cell columns).
        inverse_depth: Of each pixel, in the cell layout.
        weight: Of each pixel in the fit.
        color: Three channels in the cell layout.
    """
    position_logits, settings, direction_logits, *refit_settings = outputs.split(_FIT_OUTPUT_SIZES, 2)
    position_logits = position_logits[:, :, :, 0].unflatten(2, (2 * _FIT_RADIUS + 1, -1))
    direction_logits = direction_logits[:, :, :, 0].unflatten(2, (3, 3))
    center_color = sum_tensors(color[..., y, None, x, None, :] for y, x in product((1, 2), repeat=2)) / 4
    fit = _fit_centroids(position_logits, settings, _compute_centroids(inverse_depth, weight, color), center_color)
    planes = fit.planes
    for dilation, settings in zip(_REFIT_DILATIONS, refit_settings):
        planes = _refit_planes(direction_logits, settings, planes, dilation)
    return fit._replace(planes=planes)


def _compute_centroids(inverse_depth: Tensor, weight: Tensor, color: Tensor) -> _Centroids:
    y, x = (offset / CELL_SIZE for offset in list_offsets(CELL_SIZE, inverse_depth))
    centrality = torch.where(weight > 0, 1 - y * y - x * x, 0)
    central = max_over_cell(inverse_depth.where((centrality == max_over_cell(centrality)) & (weight > 0), 0))
    weight = weight.where((inverse_depth - central).abs() < _SURFACE_TOLERANCE * central, 0)
    total_weight = sum_over_cell(weight)
    difference, mean_y, mean_x, *mean_color = (
        sum_over_cell(weight * values) / total_weight.clamp(min=_EPSILON)
        for values in (inverse_depth - central, y, x, *color)
    )
    return _Centroids(central + difference, mean_y, mean_x, total_weight / CELL_SIZE**2, mean_color)


def _fit_centroids(position_logits: Tensor, settings: Tensor, centroids: _Centroids, color: Tensor) -> PlaneFit:
    """Fit the surface among 5x5 centroids that matches `color`, also for a cell in a hole or on a fattened boundary."""
    spatial_log_weight, color_log_weight, foreground_bias, log_tolerance, cell_logit = settings.split(1, 2)
    dy, dx = list_offsets(2 * _FIT_RADIUS + 1, color)
    candidates = gather_neighbors(centroids.inverse_depth, _FIT_RADIUS)
    y = gather_neighbors(centroids.y, _FIT_RADIUS) + dy
    x = gather_neighbors(centroids.x, _FIT_RADIUS) + dx
    colors = [gather_neighbors(channel, _FIT_RADIUS) for channel in centroids.mean_color]

    nearest = max_over_neighbors(centroids.inverse_depth, _FIT_RADIUS).clamp(min=_EPSILON)
    depth = torch.where(centroids.inverse_depth > 0, 1 / centroids.inverse_depth, _EPSILON)
    farthest = 1 / max_over_neighbors(depth, _FIT_RADIUS)
    normalized = (2 * candidates - nearest - farthest) / ((nearest - farthest).relu() + _SURFACE_TOLERANCE * nearest)
    logit = (
        position_logits
        + gather_neighbors(2 * cell_logit + centroids.pixel_fraction.clamp(min=_EPSILON).log2(), _FIT_RADIUS)
        - to_positive_scale(spatial_log_weight) * (y * y + x * x)
        - COLOR_WEIGHT * to_positive_scale(color_log_weight) * compute_color_distance(color, colors)
        + 4 * foreground_bias * normalized
    ).where(candidates > 0, MASKED_LOGIT)
    best_logit = max_over_cell(logit.detach())
    best = max_over_cell(candidates.where(logit == best_logit, 0))
    weights = exp2_clamped(logit - best_logit)

    # The tolerance grows with the distance, as the difference does on a slope.
    tolerance = 0.01 * to_positive_scale(log_tolerance.clamp(max=3)) * (1 + (dy * dy + dx * dx).sqrt())
    difference = (candidates - best) / best.clamp(min=_EPSILON)
    weight = weights * (1 - (difference / tolerance).square()).relu().square()
    weight = materialize(weight / sum_over_cell(weight))
    offset, row_slope, column_slope = _solve_least_squares(weight, y, x, difference, ridge=0.01)
    planes = Planes(best * (1 + offset.clamp(-0.3, 0.3)), best * row_slope, best * column_slope)
    return PlaneFit(planes, [sum_over_cell(weight.detach() * channel) for channel in colors], candidates, weights)


def _refit_planes(direction_logits: Tensor, settings: Tensor, planes: Planes, dilation: int) -> Planes:
    """Refit each plane to those of its eight neighbors that are coplanar with it, so that steps and corners stay."""
    strength, cell_logit, log_precision, neighbor_log_precision = settings.split(1, 2)
    dy, dx = list_offsets(3, planes.inverse_depth)
    neighbors = Planes(*(gather_neighbors(field, dilation=dilation) for field in planes))
    rise = neighbors.inverse_depth - planes.inverse_depth
    residual, neighbor_residual = (
        rise - dilation * (plane.row_slope * dy + plane.column_slope * dx) for plane in (planes, neighbors)
    )

    depth = 1 / planes.inverse_depth.detach().clamp(min=_EPSILON)
    error = residual.detach() * depth * 200 * to_positive_scale(log_precision.clamp(min=-3))
    neighbor_error = neighbor_residual.detach() * depth * 100 * to_positive_scale(neighbor_log_precision.clamp(min=-3))
    logit = (direction_logits + 3 * strength + gather_neighbors(2 * cell_logit, dilation=dilation) - 1).clamp(max=3)
    weight = exp2_clamped(logit - error.square() - neighbor_error.square())
    weight = weight.where(torch.minimum(planes.inverse_depth, neighbors.inverse_depth) > 0, 0)
    weight = torch.where((dy == 0) & (dx == 0), 1, weight)
    offset, row_slope, column_slope = _solve_least_squares(weight / sum_over_cell(weight), dy, dx, residual, ridge=0.05)
    return Planes(
        planes.inverse_depth + offset,
        planes.row_slope + row_slope / dilation,
        planes.column_slope + column_slope / dilation,
    )


def _solve_least_squares(weight: Tensor, y: Tensor, x: Tensor, z: Tensor, ridge: float) -> Planes:
    """Fit `z` over `y` and `x`, with a `ridge` penalty on the slopes. `weight` sums to 1."""
    mean_y, mean_x, mean_z = (sum_over_cell(weight * values) for values in (y, x, z))
    yy = sum_over_cell(weight * y * y) - mean_y * mean_y + ridge
    xx = sum_over_cell(weight * x * x) - mean_x * mean_x + ridge
    yx = sum_over_cell(weight * y * x) - mean_y * mean_x
    yz = sum_over_cell(weight * y * z) - mean_y * mean_z
    xz = sum_over_cell(weight * x * z) - mean_x * mean_z
    determinant = yy * xx - yx * yx
    row_slope = (xx * yz - yx * xz) / determinant
    column_slope = (yy * xz - yx * yz) / determinant
    return Planes(mean_z - row_slope * mean_y - column_slope * mean_x, row_slope, column_slope)


def evaluate_planes(planes: Planes) -> list[Tensor]:
    """Return each pixel's inverse depth on the planes of its four closest cells."""
    corners = zip(*map(_gather_corners, planes), _list_corner_offsets(planes.inverse_depth))
    return [center + row_slope * y + column_slope * x for center, row_slope, column_slope, (y, x) in corners]


def aggregate_planes(
    outputs: PlaneOutputs, fit: PlaneFit, candidates: list[Tensor], neighbor_estimate: DepthEstimate, color: Tensor
) -> DepthEstimate:
    """Estimate each pixel's depth from one surface among `candidates`, the result of `evaluate_planes`."""
    values = [candidate.detach() for candidate in candidates]
    nearest = reduce(torch.maximum, values).clamp(min=_MIN_INVERSE_DEPTH)
    farthest = reduce(torch.minimum, (value.where(value > 0, nearest) for value in values))
    foreground_weight = 4 * outputs.foreground_bias / (nearest - farthest + _SURFACE_TOLERANCE * nearest)
    consistency_weight = torch.where(neighbor_estimate.valid, 3 + 4 * outputs.depth_consistency_weight, 0)
    color_weight = materialize(COLOR_WEIGHT * to_positive_scale(outputs.color_log_weight))
    reference = neighbor_estimate.inverse_depth.detach()
    squared_tolerance = (FUSION_TOLERANCE * reference).square()
    plane_colors = zip(*map(_gather_corners, fit.mean_color))

    logits = []
    corners = zip(values, plane_colors, _gather_corners(outputs.cell_logit), _list_corner_offsets(color))
    for value, plane_color, cell_logit, (y, x) in corners:
        logit = (
            ((1 - y.abs()) * (1 - x.abs())).log2()  # The bilinear weight
            + cell_logit
            + consistency_weight * (squared_tolerance / (squared_tolerance + (value - reference).square()))
            + foreground_weight * (2 * value - nearest - farthest)
            - color_weight * compute_color_distance(color, plane_color)
        )
        logits.append(logit.where(value > 0, MASKED_LOGIT))
    precision = 1 / (_SURFACE_TOLERANCE * nearest).square()
    inverse_depth, outlier_fraction, weights = blend_one_surface(candidates, logits, precision)
    inverse_depth = materialize(inverse_depth)
    penalty = outlier_fraction * (1 + outputs.outlier_penalty_scale)
    return DepthEstimate(inverse_depth.clamp(min=_MIN_INVERSE_DEPTH), inverse_depth > 0, penalty, weights)


def fuse_estimates(
    outputs: PlaneOutputs, neighbor_estimate: DepthEstimate, plane_estimate: DepthEstimate, measured: Tensor
) -> DepthEstimate:
    """Blend the estimates where they agree, and select one elsewhere. `measured` marks a valid own depth pixel."""
    from_neighbors, from_planes = neighbor_estimate.inverse_depth, plane_estimate.inverse_depth
    agree = neighbor_estimate.valid & ((from_planes - from_neighbors).abs() < FUSION_TOLERANCE * from_neighbors)
    use_plane = plane_estimate.valid & ~agree & (~neighbor_estimate.valid | (outputs.use_plane_logit > 0))
    use_plane = materialize(torch.where(use_plane, 1.0, 0.0))  # Compiled code stores floats faster than masks.
    plane_weight = torch.where(agree, torch.sigmoid(3 * outputs.plane_blend_logit), use_plane)
    penalty = (
        torch.where(use_plane > 0, outputs.use_plane_penalty, neighbor_estimate.confidence_penalty)
        + plane_weight.detach() * plane_estimate.confidence_penalty
        + torch.where(measured, 0, outputs.filling_penalty)
    )
    valid = neighbor_estimate.valid | plane_estimate.valid
    return DepthEstimate(from_neighbors.lerp(from_planes, plane_weight), valid, penalty, [])


def _gather_corners(cells: Tensor) -> list[Tensor]:
    """Return, for each pixel, a per-cell value of the four cells whose centers surround it."""
    neighbors = gather_neighbors(cells)
    corners = (neighbors[:, :, top : top + 2, left : left + 2] for top, left in product(range(2), repeat=2))
    # Each of the 2x2 values covers one quadrant of the cell.
    return [
        values[:, :, :, None, :, None].expand(-1, -1, 2, 2, 2, 2, -1).flatten(4, 5).flatten(2, 3) for values in corners
    ]


def _list_corner_offsets(like: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Return the y and x offsets from the centers of those four cells to each pixel."""
    y, x = (offset / CELL_SIZE % 1 for offset in list_offsets(CELL_SIZE, like))
    return [(y - top, x - left) for top, left in product(range(2), repeat=2)]
