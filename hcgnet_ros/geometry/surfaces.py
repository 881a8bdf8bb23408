"""Classifies depth pixels by their neighborhood."""

import math

from torch import Tensor

from hcgnet_ros.utils.image_ops import max_filter, min_filter, pad_border

BACKGROUND_RATIO = 1.045  # A depth this many times another is its background.
SUPPORT_TOLERANCE = 0.025  # Relative depth


def find_supported_pixels(depth: Tensor) -> Tensor:
    """Return the mask of the pixels with an 8-connected neighbor within 2.5 % of their depth, which no speckle has.

    `depth` is (..., h, w) in meters, with infinity for invalid pixels.
    """
    rows, columns = depth.shape[-2:]
    padded = pad_border(depth, 1, math.inf)
    gap = (padded[..., :rows, :columns] - depth).abs_()
    for top, left in ((0, 1), (0, 2), (1, 0), (1, 2), (2, 0), (2, 1), (2, 2)):
        gap = gap.minimum((padded[..., top : top + rows, left : left + columns] - depth).abs_())
    return gap < SUPPORT_TOLERANCE * depth


def find_thin_pixels(depth: Tensor, radius: int = 1) -> Tensor:
    """Return the mask of the pixels that are not in or next to a square of `radius` that is about as near, or nearer.

    `depth` is (..., h, w) in meters, with infinity for invalid pixels.
    """
    return min_filter(max_filter(depth, radius), radius + 1) > BACKGROUND_RATIO * depth
