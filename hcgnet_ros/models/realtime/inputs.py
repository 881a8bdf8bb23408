"""The inputs of the `realtime` network: each pixel's 3x3 window of depth pixels, and the trunk's features.

The trunk sees only differences of log depth, so it is scale-invariant and safe in half precision.
"""

import math
from collections.abc import Callable, Iterable
from functools import reduce
from itertools import product
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from hcgnet_ros.models.flying_pixels import compute_inlier_log_depth
from hcgnet_ros.models.realtime.cells import (
    CELL_SIZE,
    COLOR_WEIGHT,
    MASKED_LOGIT,
    Layout,
    compute_color_distance,
    exp2_clamped,
    gather_neighbors,
    pack_rgb,
    split_into_cells,
    sum_over_cell,
    sum_tensors,
    unpack_rgb,
)
from hcgnet_ros.utils.image_ops import materialize, max_filter, pad_border, resize_nearest

FILL_RADIUS = 2  # Depth pixels from a measurement, beyond which the output is invalid
NOISE_FLOOR = 0.01  # Log depth. Smaller differences are not normalized to look like an edge.
NEIGHBOR_OFFSETS = list(product((-1, 0, 1), repeat=2))  # (dx, dy) from the pixel's own depth pixel
CENTER_INDEX = NEIGHBOR_OFFSETS.index((0, 0))
_COARSE_SCALE_FACTOR = 3.45
_POINT_SAMPLING_SCALE_FACTOR = 2.5  # Below this, a depth pixel of a strided image takes the color of one pixel.
_SPATIAL_SHARPNESS = 2.2  # With this, the weights of three depth pixels interpolate a slope almost exactly.
_CURVATURE_DILATIONS = (1, 3, 8)  # Cells
_CURVATURE_DIRECTIONS = ((0, 0), (0, 1), (0, 2), (1, 0))  # Indices into 3x3 cells. Each has an opposite one.
WINDOW_CHANNEL_COUNT = 6 * CELL_SIZE**2 + 18 + 2 * CELL_SIZE + 2
SHAPE_CHANNEL_COUNT = CELL_SIZE**2 + 9 + len(_CURVATURE_DIRECTIONS) * len(_CURVATURE_DILATIONS) + 1


class Window(NamedTuple):
    """The 3x3 depth pixels around each pixel, in the cell layout. The lists follow NEIGHBOR_OFFSETS."""

    normalized_depths: list[Tensor]  # From about -1 at the nearest to 1 at the farthest, and 1 where invalid
    color_distances: list[Tensor]  # Between the pixel and the depth pixel
    valid: list[Tensor]
    spatial_logits: list[Tensor]
    log_depth_center: Tensor  # The log depth at a normalized depth of 0
    log_depth_scale: Tensor  # Log depth per unit of normalized depth
    empty: Tensor  # True where all nine are invalid


class PreprocessedInputs(NamedTuple):
    """The network's inputs, resampled to the predicted pixels."""

    color: Tensor  # Three channels, each in the cell layout
    window: Window
    layout: Layout
    stride: int
    packed_rgb: Tensor  # (batch, H, W)
    log_depth: Tensor  # (batch, h, w), infinite for invalid and flying pixels
    depth_pixel_rgb: Tensor  # (batch, h, w): the packed color at each depth pixel


def is_coarse(width: int, depth_width: int) -> bool:
    """Return whether the scale factor is so large that one depth pixel can hold a whole small surface."""
    return width > _COARSE_SCALE_FACTOR * depth_width


def find_fillable_pixels(depth: Tensor, layout: Layout) -> Tensor:
    """Return the mask, in `layout`, of the pixels within FILL_RADIUS of a measurement in `depth`, (batch, h, w)."""
    return layout.resample(max_filter(((depth > 0) & (depth < math.inf)).float(), FILL_RADIUS)) > 0


def preprocess_inputs(color: Tensor, depth: Tensor, layout: Layout, stride: int, planes: bool) -> PreprocessedInputs:
    """Remove flying pixels and build each predicted pixel's window.

    Args:
        color: RGB (batch, H, W, 3), from 0 to 255.
        depth: (batch, h, w) in meters.
        layout: Of the predicted pixels.
        stride: The distance between the predicted pixels.
        planes: Whether the architecture has planes. Without them, the flying pixel filter is that of release 0.2.
    """
    width, depth_width = color.shape[2], depth.shape[2]
    packed_rgb = materialize(pack_rgb(*(color.round() if color.is_floating_point() else color).unbind(3)))
    log_depth = compute_inlier_log_depth(depth, planes, planes and not is_coarse(width, depth_width))
    if packed_rgb.shape == depth.shape or (stride > 1 and width < _POINT_SAMPLING_SCALE_FACTOR * depth_width):
        depth_pixel_rgb = resize_nearest(packed_rgb, depth.shape[1:])
    else:
        resized = F.interpolate(color.permute(0, 3, 1, 2).float(), depth.shape[1:], mode="bilinear")
        depth_pixel_rgb = pack_rgb(*(resized + 0.5).floor().unbind(1))
    cell_color = torch.stack(unpack_rgb(split_into_cells(packed_rgb[:, ::stride, ::stride])))
    window = _build_window(cell_color, log_depth, depth_pixel_rgb, layout)
    return PreprocessedInputs(cell_color, window, layout, stride, packed_rgb, log_depth, depth_pixel_rgb)


def _build_window(color: Tensor, log_depth: Tensor, depth_pixel_rgb: Tensor, layout: Layout) -> Window:
    log_depth = pad_border(log_depth, 1, math.inf)
    depth_pixel_rgb = pad_border(depth_pixel_rgb, 1)
    depth_lines = [layout.select_columns(log_depth, offset) for offset in range(3)]
    color_lines = [unpack_rgb(layout.select_columns(depth_pixel_rgb, offset)) for offset in range(3)]

    def reduce_window(combine: Callable[[Tensor, Tensor], Tensor], lines: Iterable[Tensor]) -> Tensor:
        rows = reduce(combine, lines)
        return layout.select_rows(materialize(combine(combine(rows[:, :-2], rows[:, 1:-1]), rows[:, 2:])))

    nearest = reduce_window(torch.minimum, depth_lines)
    farthest = reduce_window(torch.maximum, (line.where(line < math.inf, -math.inf) for line in depth_lines))
    empty = nearest > farthest
    center = torch.where(empty, 0, (farthest + nearest) / 2)
    scale = (farthest - nearest).relu() / 2 + NOISE_FLOOR
    inverse_scale = 1 / scale
    window = Window([], [], [], [], center, scale, empty)
    for dx, dy in NEIGHBOR_OFFSETS:
        neighbor = layout.select_rows(depth_lines[1 + dx], 1 + dy)
        neighbor_color = (layout.select_rows(channel, 1 + dy) for channel in color_lines[1 + dx])
        normalized = ((neighbor - center) * inverse_scale).clamp(max=1)
        window.normalized_depths.append(normalized)
        # Between equal colors, the nearer depth wins.
        window.color_distances.append(torch.maximum(compute_color_distance(color, neighbor_color), normalized))
        window.valid.append(neighbor < math.inf)
        squared_distance = (dy - layout.row_offsets).square() + (dx - layout.column_offsets).square()
        window.spatial_logits.append(-_SPATIAL_SHARPNESS * squared_distance)
    return window


def build_input_features(
    inputs: PreprocessedInputs, planes: bool, dtype: torch.dtype = torch.float32
) -> tuple[Tensor, Tensor]:
    """Return the trunk's color and depth inputs, each (batch, channels, cell rows, cell columns) of `dtype`."""
    layout = inputs.layout
    features, log_depth = _compute_window_features(inputs.window)
    scale_factor = layout.scale_factor.clamp(0.5, 16.0).view(1, 1)
    features += [2 * layout.row_offsets[..., 0], 2 * layout.column_offsets]
    features += [scale_factor.log2() / 2 - 1, 2 / scale_factor - 1]
    if planes:
        features += _compute_shape_features(log_depth, ~inputs.window.empty)
        features.append(torch.full_like(scale_factor, float(inputs.stride > 1)))
    batch_size, rows, *_, columns = log_depth.shape

    def concatenate(tensors: Iterable[Tensor]) -> Tensor:
        return torch.cat(
            [tensor.to(dtype).expand(batch_size, rows, -1, columns).transpose(1, 2) for tensor in tensors], 1
        )

    return concatenate(_to_channels((channel - 128) / 64) for channel in inputs.color), concatenate(features)


def _to_channels(cells: Tensor) -> Tensor:
    """Flatten the y and x axes in column-major order, as stored weights expect."""
    return materialize(cells).transpose(2, 3).flatten(2, 3)


def _compress_difference(difference: Tensor, knee: float) -> Tensor:
    """Map to the range from -2 to 2, so that noise stays visible beside an edge."""
    return 2 * difference / (difference.abs() + knee)


def _compute_window_features(window: Window) -> tuple[list[Tensor], Tensor]:
    """Return features of `window`, and the log depth that a joint bilateral filter estimates from it."""
    depths, color_distances, valid, spatial_logits, center, scale, empty = window
    # An empty window is encoded as nine far depths with a negative spread, which no measurement has.
    shown = [mask | empty for mask in valid]
    spread = torch.where(empty, -0.5, 1.5 - 2 * NOISE_FLOOR / scale)

    logits = (logit - 2 * COLOR_WEIGHT * distance for logit, distance in zip(spatial_logits, color_distances))
    weights = [exp2_clamped(logit.where(mask, MASKED_LOGIT)) for mask, logit in zip(shown, logits)]
    total_weight = sum_tensors(weights)
    estimate = sum_tensors(weight * depth for weight, depth in zip(weights, depths)) / total_weight
    residual = (200 * (depths[CENTER_INDEX] - estimate) * scale).clamp(-2, 2) * shown[CENTER_INDEX]

    missing = [(~mask).float() for mask in shown]
    depths = [depth * mask for depth, mask in zip(depths, shown)]
    per_pixel = missing[CENTER_INDEX], depths[CENTER_INDEX], estimate, residual, 1 / (5 * total_weight + 0.5), spread
    at_cell_center = [feature[:, :, CELL_SIZE // 2, CELL_SIZE // 2, None] for feature in depths + missing]
    return [*map(_to_channels, per_pixel), *at_cell_center], center + estimate * scale


def _compute_shape_features(log_depth: Tensor, valid: Tensor) -> list[Tensor]:
    """Return the slope and the curvature between cells. Without the curvature, a slope would hide the noise."""
    inverse_depth = materialize(torch.exp(-log_depth).where(valid, 0))
    valid = inverse_depth > 0
    mean = sum_over_cell(inverse_depth) / sum_over_cell(valid.float()).clamp(min=1)
    inverse_mean = torch.where(mean > 0, 1 / mean, 0)
    neighbors = gather_neighbors(mean)
    features = [
        _to_channels(_compress_difference(inverse_depth * inverse_mean - 1, 0.01) * valid),
        _to_channels(_compress_difference((neighbors - mean) * inverse_mean, 0.03) * (neighbors > 0)),
    ]
    for dilation in _CURVATURE_DILATIONS:
        neighbors = gather_neighbors(mean, dilation=dilation)
        for y, x in _CURVATURE_DIRECTIONS:
            first, opposite = neighbors[:, :, y, x, None], neighbors[:, :, 2 - y, 2 - x, None]
            curvature = (first + opposite - 2 * mean[:, :, 0]) * inverse_mean[:, :, 0]
            features.append(_compress_difference(curvature, 0.004) * (torch.minimum(first, opposite) > 0))
    return features
