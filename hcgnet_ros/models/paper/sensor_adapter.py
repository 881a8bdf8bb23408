"""Runs a network that was trained on dense depth from 0 to 1 on a sensor's depth, with its holes and its range."""

import math
from collections.abc import Callable
from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor

from hcgnet_ros.models.flying_pixels import compute_inlier_log_depth
from hcgnet_ros.utils.image_ops import max_filter, min_filter

DenseNetwork = Callable[[Tensor, Tensor], Tensor]  # From color and depth to depth, all (batch, channels, h, w)
_MIN_DEPTH_RANGE = 1e-6
# In log depth
_MISSING = 1e6  # Unlike infinity, it can be subtracted from itself.
_SURFACE_TOLERANCE = 0.02
_MAX_SLOPE = 0.2  # Per depth pixel


def fill_holes(depth: Tensor) -> Tensor:
    """Give each hole the farther of the depths beside it, because most holes are shadows on a background.

    The result is 0 only if `depth`, (..., rows, columns), has no measurement at all.
    """
    depth = depth.nan_to_num(0, 0, 0).clamp(min=0)
    for dimension in (-1, -2):
        backward = _fill_forward(depth.flip(dimension), dimension).flip(dimension)
        depth = torch.maximum(_fill_forward(depth, dimension), backward)
    return depth


def _fill_forward(depth: Tensor, dimension: int) -> Tensor:
    """Replace each 0 by the last measurement along `dimension`."""
    indices = torch.arange(depth.shape[dimension], device=depth.device).view(-1, *[1] * (-1 - dimension))
    return depth.gather(dimension, (indices * (depth > 0)).cummax(dimension).values)


def run_normalized(network: DenseNetwork, color: Tensor, depth: Tensor) -> Tensor:
    """Run `network` on `depth` normalized by its own range, not by the ground truth's, and undo that on the output."""
    min_depth = depth.amin((2, 3), keepdim=True)
    depth_range = (depth.amax((2, 3), keepdim=True) - min_depth).clamp(min=_MIN_DEPTH_RANGE)
    return network(color, (depth - min_depth) / depth_range) * depth_range + min_depth


def upsample_sensor_depth(network: DenseNetwork, scale: int, color: Tensor, depth: Tensor) -> tuple[Tensor, Tensor]:
    """Implement `Descriptor.upsample` with a `network` for the factor `scale`. Each valid output has confidence 1."""
    guide = color.permute(0, 3, 1, 2).contiguous() / 255
    guide = F.interpolate(guide, [scale * size for size in depth.shape[1:]], mode="bilinear")
    output = run_normalized(network, guide, fill_holes(depth)[:, None])
    output = _constrain_to_measurements(output, depth[:, None], scale)
    output = F.interpolate(output, color.shape[1:3], mode="nearest-exact")[:, 0]
    return output, output.isfinite().float()


def _constrain_to_measurements(output: Tensor, depth: Tensor, scale: int) -> Tensor:
    """Set to NaN each pixel whose own depth pixel is invalid, or that matches none of its 3x3 depth pixels."""
    rows, columns = depth.shape[2:]
    padded = F.pad(compute_inlier_log_depth(depth), (2, 2, 2, 2), value=math.inf).clamp(max=_MISSING)
    log_depth = padded[..., 1:-1, 1:-1]
    dx = padded[..., 1:-1, :].diff(dim=-1).abs()
    dy = padded[..., 1:-1].diff(dim=-2).abs()
    slope = 0.5 * (_estimate_slope(dx[..., 1:], dx[..., :-1]) + _estimate_slope(dy[..., 1:, :], dy[..., :-1, :]))

    # These networks ring at a sensor's edges. Clamping keeps the pixels that overshoot.
    nearest = min_filter(log_depth - slope, 1)
    farthest = max_filter((log_depth + slope).where(log_depth < _MISSING, -_MISSING), 1)
    pixels = output.unflatten(3, (columns, scale)).unflatten(2, (rows, scale))
    pixels = pixels.clamp(*(bound.exp()[..., 1:-1, None, 1:-1, None] for bound in (nearest, farthest)))

    log_pixels = pixels.log()
    on_surface = torch.zeros_like(pixels, dtype=torch.bool)
    for top, left in product(range(3), repeat=2):
        neighbor = (..., slice(top, top + rows), None, slice(left, left + columns), None)
        on_surface |= (log_pixels - log_depth[neighbor]).abs() < _SURFACE_TOLERANCE + slope[neighbor]
    measured = depth.isfinite() & (depth > 0)
    return pixels.where(on_surface & measured[..., None, :, None], math.nan).reshape_as(output)


def _estimate_slope(before: Tensor, after: Tensor) -> Tensor:
    """Return the smaller of the steps to two opposite neighbors if they are similar, and 0 at a depth edge."""
    smaller = torch.minimum(before, after)
    return smaller * (torch.maximum(before, after) < (2 * smaller).clamp(max=_MAX_SLOPE))
