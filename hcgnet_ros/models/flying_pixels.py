"""Removes flying pixels, in which a ToF camera mixed a near and a far surface, from a network's input.

Along a straight edge they line up and look like a surface. NaN marks invalid pixels here, and fails every comparison.
"""

import math
from functools import reduce
from itertools import product

import torch
from torch import Tensor

from hcgnet_ros.utils.image_ops import materialize, pad_border
from hcgnet_ros.utils.units import INLIER_TOLERANCE

_MIN_JUMP = 0.05  # Log depth between the two surfaces
_MIN_GAP = 0.015  # Log depth from a flying pixel to either surface


def compute_inlier_log_depth(depth: Tensor, keep_stairs: bool = False, remove_outliers: bool = False) -> Tensor:
    """Return the log of `depth`, (..., h, w), with infinity for invalid and flying pixels.

    Args:
        depth: In meters. Zero, NaN and infinity are invalid.
        keep_stairs: Whether to keep stair treads that are one pixel wide.
        remove_outliers: Whether to also remove the pixels that lie between their neighbors and match none of them.
    """
    measured = (depth > 0) & (depth < math.inf)
    log_depth = materialize(depth.log().where(measured, math.nan))
    padded = pad_border(log_depth, 3, math.nan)
    rejected = _detect_flying_pixels(padded[..., 3:-3, :], -1, keep_stairs)
    rejected = rejected | _detect_flying_pixels(padded[..., 3:-3], -2, keep_stairs)
    if remove_outliers:
        rejected = rejected | _detect_isolated_outliers(log_depth)
    return log_depth.where(measured & ~rejected, math.inf)


def _detect_flying_pixels(padded: Tensor, dimension: int, keep_stairs: bool) -> Tensor:
    """Return the mask of the pixels between two level surfaces along `dimension`, which is padded by 3."""
    steps = padded.diff(dim=dimension)
    length = steps.shape[dimension] - 5
    first, before, incoming, outgoing, after, last = (steps.narrow(dimension, start, length) for start in range(6))
    jump = incoming + outgoing
    # On a steep floor, the outer steps are as large as the inner ones.
    is_abrupt = torch.minimum(incoming.abs() - 2 * before.abs(), outgoing.abs() - 2 * after.abs()) > _MIN_GAP
    is_flying = (incoming * outgoing > 0) & (jump.abs() > _MIN_JUMP) & is_abrupt
    if not keep_stairs:
        return is_flying
    # A tread one pixel wide has treads two pixels wide on either side.
    return is_flying & ~(torch.minimum(first * jump, last * jump) > jump.square() / 4)


def _detect_isolated_outliers(log_depth: Tensor) -> Tensor:
    """Return the mask of the pixels between their neighbors that match none and are not on a plane through them."""
    rows, columns = log_depth.shape[-2:]
    padded = pad_border(log_depth, 1, math.nan)
    corners = [corner for corner in product(range(3), repeat=2) if corner != (1, 1)]
    steps = [padded[..., top : top + rows, left : left + columns] - log_depth for top, left in corners]
    has_similar = reduce(torch.logical_or, (step.abs() < INLIER_TOLERANCE for step in steps))
    has_farther = reduce(torch.logical_or, (step > 0 for step in steps))
    has_nearer = reduce(torch.logical_or, (step < 0 for step in steps))
    line_count = sum(((step + opposite).abs() < _MIN_GAP).float() for step, opposite in zip(steps[:4], steps[::-1]))
    return has_farther & has_nearer & ~has_similar & (line_count < 2)
