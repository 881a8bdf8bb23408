"""The rules after the `realtime` network: shadow removal, completion of strided output, foreground restoration."""

import math
from collections.abc import Callable
from functools import reduce

import torch
import torch.nn.functional as F
from torch import Tensor

from hcgnet_ros.geometry.surfaces import BACKGROUND_RATIO, find_supported_pixels, find_thin_pixels
from hcgnet_ros.models.realtime.cells import Layout, compute_color_distance, merge_cells, unpack_rgb
from hcgnet_ros.models.realtime.inputs import CENTER_INDEX, PreprocessedInputs, Window, find_fillable_pixels
from hcgnet_ros.utils.image_ops import materialize, max_filter, min_filter, pad_border
from hcgnet_ros.utils.units import INLIER_TOLERANCE

_SURFACE_TOLERANCE = 0.03  # Relative inverse depth
# In gray levels of color distance
_DIFFERENT_COLOR = 150
_SAME_COLOR = 20  # Above the noise of a dark image
_PROXIMITY_WEIGHT = 20.0
_MEASUREMENT_WEIGHT = 25.0
_CENTER_TOLERANCE_PX = 0.55  # A little over half a pixel, because the scale factor differs between the axes
_MAX_TRIM_RADIUS = 3  # Depth pixels
_MIN_STAIR_DROP = 0.05  # Log depth over four depth pixels
_STAIR_RADIUS = 6  # Depth pixels


def find_shadow_pixels(depth: Tensor, window: Window, layout: Layout) -> Tensor:
    """Return the mask of the pixels near a wide hole where a guess from coarse depth would be a large false surface.

    These are over half a depth pixel inside the hole, or on its boundary with another color than their depth pixel's.
    """

    def reduce_corners(combine: Callable[[Tensor, Tensor], Tensor], mask: Tensor, fill_value: float) -> Tensor:
        padded = pad_border(mask, 1, fill_value)
        rows = combine(padded[:, 1:], padded[:, :-1])
        return combine(rows[..., 1:], rows[..., :-1])

    missing = torch.where(depth > 0, 0.0, 1.0)
    touches_hole = reduce_corners(torch.maximum, max_filter(min_filter(missing, 1), 1), 0)
    # 0 away from wide holes, 1 between one and a measurement, and 2 inside
    hole_level = layout.resample_corners(touches_hole + touches_hole * reduce_corners(torch.minimum, missing, 1))
    has_other_color = window.valid[CENTER_INDEX] & (window.color_distances[CENTER_INDEX] > _DIFFERENT_COLOR)
    return hole_level > torch.where(has_other_color, 0, 1)


def upsample_guided(
    inverse_depth: Tensor, confidence: Tensor, inputs: PreprocessedInputs, depth: Tensor, pixel_layout: Layout
) -> tuple[Tensor, Tensor]:
    """Fill in the columns, and then the rows, between the predicted ones.

    A new pixel interpolates its two predicted neighbors if they lie on one surface, and otherwise copies one of them.

    Args:
        inverse_depth: Of the predicted pixels, in the cell layout, with 0 for invalid.
        confidence: Its confidence.
        inputs: The network's inputs.
        depth: The input depth, (batch, h, w).
        pixel_layout: Of all pixels, in cells of one pixel.

    Returns:
        Inverse depth and confidence in `pixel_layout`.
    """
    stride = inputs.stride
    _, height, width = inputs.packed_rgb.shape
    fillable = find_fillable_pixels(depth, pixel_layout)
    measured = pixel_layout.resample(torch.exp(-inputs.log_depth))[:, :, 0, 0]
    weight = _MEASUREMENT_WEIGHT / max(width / depth.shape[2], 1)  # A wide depth pixel says less about each pixel.
    predicted = (..., slice(math.ceil(height / stride)), slice(math.ceil(width / stride)))
    values = [materialize(merge_cells(cells)[predicted]) for cells in (inverse_depth, confidence)]
    values = _interpolate_along(-1, values, inputs.packed_rgb[:, ::stride], measured[:, ::stride], stride, weight)
    values = _interpolate_along(-2, values, inputs.packed_rgb, measured, stride, weight)
    inverse_depth, confidence = (image[:, :, None, None].where(fillable, 0) for image in values)
    return inverse_depth, confidence


def _interpolate_along(
    dimension: int, values: list[Tensor], packed_rgb: Tensor, measured: Tensor, stride: int, measurement_weight: float
) -> list[Tensor]:
    """Upsample `values`, inverse depth and confidence, along `dimension` to the size of `packed_rgb`."""
    length = packed_rgb.shape[dimension]
    padding = (0, -length % stride) if dimension == -1 else (0, 0, 0, -length % stride)

    def split_phases(image: Tensor) -> list[Tensor]:
        image = F.pad(image, padding) if any(padding) else image
        phases = image.unflatten(dimension, (-1, stride)).unbind(dimension)
        return [materialize(phase) if dimension == -1 else phase for phase in phases]

    colors = split_phases(packed_rgb)
    measurements = split_phases(measured)
    next_values = [_shift_lines(image, dimension, 1) for image in values]
    first_color, second_color = unpack_rgb(colors[0]), unpack_rgb(_shift_lines(colors[0], dimension, 1))
    first, second = values[0], next_values[0]
    rise = materialize(second - first)
    direction = rise.sign()
    # On a steep floor, the neighboring steps are as large as this one.
    slope = torch.minimum(*(_shift_lines(rise, dimension, offset) * direction for offset in (-1, 1))).relu()
    farther = torch.minimum(first, second)
    is_continuous = rise.abs() < torch.minimum(_SURFACE_TOLERANCE * farther + 1.5 * slope, farther / 4)

    phases = [values]
    for phase in range(1, stride):
        fraction = phase / stride
        color = unpack_rgb(colors[phase])
        by_color = compute_color_distance(color, first_color) - compute_color_distance(color, second_color)
        by_depth = _compare_surfaces(first, measurements[phase]) - _compare_surfaces(second, measurements[phase])
        # A tie goes to the nearer surface.
        evidence = by_color + measurement_weight * by_depth + _PROXIMITY_WEIGHT * (2 * fraction - 1) + direction / 2
        weight = torch.where(is_continuous, fraction, (evidence > 0).float())
        phases.append([image.lerp(next_image, weight) for image, next_image in zip(values, next_values)])
    interleaved = (torch.stack(images, dimension).flatten(dimension - 1, dimension) for images in zip(*phases))
    return [image.narrow(dimension, 0, length) for image in interleaved]


def _compare_surfaces(first: Tensor, second: Tensor) -> Tensor:
    """Return 0 for equal inverse depths, two holes included, rising to 1 for different surfaces."""
    return ((first - second).abs() / (_SURFACE_TOLERANCE * (first + second) + 1e-9)).clamp(max=1)


def _shift_lines(image: Tensor, dimension: int, offset: int) -> Tensor:
    """Return each line's next (`offset` 1) or previous (-1) line along `dimension`, repeating the border."""
    last = image.shape[dimension] - 1
    if offset > 0:
        return materialize(torch.cat([image.narrow(dimension, 1, last), image.narrow(dimension, last, 1)], dimension))
    return materialize(torch.cat([image.narrow(dimension, 0, 1), image.narrow(dimension, 0, last)], dimension))


def restore_foreground(
    inverse_depth: Tensor,
    unmasked: Tensor,
    nearest_output: Tensor,
    depth: Tensor,
    color_distance: Tensor,
    layout: Layout,
    shape: tuple[int, int],
    stride: int,
) -> Tensor:
    """Put measured depth back where the network removed it.

    The network may trim the boundary of a solid object, which cameras fatten, but not its interior. It may remove
    pixels of a thin object or a stair tread only where their color differs, and it may not remove a whole object.

    Args:
        inverse_depth: The output in `layout`, with 0 for invalid.
        unmasked: The same before the network rejected any pixel.
        nearest_output: The maximum of `inverse_depth` over the surrounding 3x3 cells.
        depth: The input depth, (batch, h, w) in meters.
        color_distance: Between each pixel and its own depth pixel.
        layout: Of all pixels.
        shape: The height and width of the output.
        stride: The distance between the predicted pixels. Any narrower object is thin.
    """
    stride_in_depth_pixels = stride * depth.shape[2] / shape[1]
    depth = materialize(depth.where(depth > 0, math.inf))
    supported = materialize(torch.where(find_supported_pixels(depth), 1 / depth, 0))
    thin = supported.where(find_thin_pixels(depth, max(1, math.ceil((stride_in_depth_pixels - 1) / 2))), 0)
    interior = supported.where(max_filter(depth, _MAX_TRIM_RADIUS) < BACKGROUND_RATIO * depth, 0)
    supported, thin, interior = (
        layout.resample(_merge_skipped(image, layout, shape)) for image in (supported, thin, interior)
    )
    slope = layout.resample(_compute_tread_slopes(depth))
    offset = torch.maximum(layout.row_offsets.abs(), layout.column_offsets.abs())
    at_center = offset * layout.scale_factor < _CENTER_TOLERANCE_PX
    matches_center = materialize(torch.where(at_center, -1, color_distance - _SAME_COLOR)) < 0

    off_tread = (unmasked - supported).abs() > (INLIER_TOLERANCE + 1.5 * offset * slope) * supported
    on_tread = torch.where(off_tread & (matches_center | (inverse_depth == 0)), supported, unmasked)
    output = torch.where((slope < math.inf) & (supported > 0), on_tread, inverse_depth)
    thin_removed = matches_center & (thin > BACKGROUND_RATIO * inverse_depth)
    object_removed = at_center & (supported > BACKGROUND_RATIO * nearest_output)
    interior_removed = (unmasked > 0) & (interior > BACKGROUND_RATIO * unmasked)
    return torch.where(thin_removed | object_removed | interior_removed, supported, output)


def _merge_skipped(inverse_depth: Tensor, layout: Layout, shape: tuple[int, int]) -> Tensor:
    """Merge each row and column that no pixel reads, below a scale factor of 1, into the one before it."""
    for dimension, indices in ((-2, layout.rows), (-1, layout.columns)):
        if shape[dimension] >= inverse_depth.shape[dimension]:
            continue
        lines = torch.arange(inverse_depth.shape[dimension], device=indices.device)
        skipped = (lines > 0).float().index_fill(0, indices.flatten(), 0).view(-1, *[1] * (-1 - dimension))
        inverse_depth = torch.maximum(inverse_depth, (inverse_depth * skipped).roll(-1, dimension))
    return inverse_depth


def _compute_tread_slopes(depth: Tensor) -> Tensor:
    """Return the smallest nearby step of log depth for the pixels in a long, steep descent, and infinity elsewhere.

    That is the slope of a floor at a grazing angle, or of a stair tread, which looks like a line of flying pixels.
    """
    log_depth = materialize(depth.log().where(depth < math.inf, math.nan))
    return torch.minimum(_compute_slopes_along(log_depth, -1), _compute_slopes_along(log_depth, -2))


def _compute_slopes_along(log_depth: Tensor, dimension: int) -> Tensor:
    length = log_depth.shape[dimension]
    indices = torch.arange(-_STAIR_RADIUS, length + _STAIR_RADIUS, device=log_depth.device)
    clamped = indices.clamp(0, length - 1)
    mirrored = (2 * clamped - indices).clamp(0, length - 1)
    start, end = (  # A point reflection, so that each slope continues beyond the border
        2 * log_depth.index_select(dimension, clamped[margin]) - log_depth.index_select(dimension, mirrored[margin])
        for margin in (slice(_STAIR_RADIUS), slice(-_STAIR_RADIUS, None))
    )
    padded = materialize(torch.cat([start, log_depth, end], dimension))

    def compute_drop(first: int, last: int) -> Tensor:
        shifted = [padded.narrow(dimension, _STAIR_RADIUS + offset, length) for offset in (first, last)]
        return shifted[1] - shifted[0]

    drop = compute_drop(-2, 2)
    adjacent_drop = torch.minimum(compute_drop(-6, -2) * drop.sign(), compute_drop(2, 6) * drop.sign())
    # At a depth edge, the central drop is far greater than the adjacent ones.
    is_descent = (adjacent_drop > _MIN_STAIR_DROP) & (drop.abs() < 3 * adjacent_drop)
    smallest_step = reduce(torch.minimum, (compute_drop(offset, offset + 1).abs() for offset in range(-2, 2)))
    return smallest_step.where(is_descent & (smallest_step < math.inf), math.inf)
