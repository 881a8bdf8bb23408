"""Checks of a frame's input images, and of a device's results against a reference."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from hcgnet_ros.geometry.camera import Rig
from hcgnet_ros.geometry.rectification import ColorImage
from hcgnet_ros.utils.errors import InputError
from hcgnet_ros.utils.memory import check_image_size
from hcgnet_ros.utils.types import DepthImage, RgbImage
from hcgnet_ros.utils.units import SATURATED_DEPTH, check_depth_in_meters, convert_to_meters


class MismatchError(RuntimeError):
    """Two computations of the same frame gave different results."""


def validate_images(
    color: RgbImage | ColorImage, depth: DepthImage, rig: Rig | None, has_unit: bool
) -> tuple[ColorImage, DepthImage]:
    """Return the images in the pipeline's types, or raise InputError. `has_unit` skips the check for millimeters."""
    if not isinstance(color, ColorImage):
        color = np.asarray(color)
        if color.dtype != np.uint8 or color.ndim != 3 or color.shape[2] != 3 or not color.size:
            raise InputError(f"color must be uint8 RGB shaped (height, width, 3), not {color.dtype} {color.shape}")
        color = ColorImage(color)
    depth = np.asarray(depth)
    if depth.dtype.kind != "f" or depth.ndim != 2 or not depth.size:
        raise InputError(f"depth must be float meters shaped (height, width), not {depth.dtype} {depth.shape}")
    for name, shape, camera in (("color", color.shape, rig and rig.color), ("depth", depth.shape, rig and rig.depth)):
        check_image_size(f"the {name} image", shape[1], shape[0])
        if camera and shape[:2] != camera.shape:
            sizes = f"{shape[1]}x{shape[0]}, but its calibration is for {camera.width}x{camera.height}"
            raise InputError(f"the {name} image is {sizes}")
    if depth.dtype != np.float32 or (depth >= SATURATED_DEPTH).any():
        depth = convert_to_meters(depth)
    if not has_unit:
        check_depth_in_meters(depth)
    return color, depth


def is_block_replicated(depth: DepthImage) -> bool:
    """Return whether `depth` was enlarged at least twofold by repeating pixels, as drivers do to align it to color.

    Then most rows repeat the row above, and no value is only one pixel wide. Parallax shifts the columns, so that
    they need not repeat exactly.
    """
    values = np.nan_to_num(depth, posinf=0, neginf=0)
    row_changes = (values[1:] != values[:-1]).mean(1)
    column_changes = values[:, 1:] != values[:, :-1]
    # Blocks over ten rows high are flat objects, and without changes along a row there is no evidence.
    if min(depth.shape) < 16 or np.mean(row_changes > 0.05) < 0.1 or column_changes.mean() < 0.005:
        return False
    rows_repeat = np.minimum(row_changes[1:], row_changes[:-1]).mean() < 0.2 * row_changes.mean()
    columns_repeat = (column_changes[:, 1:] & column_changes[:, :-1]).mean() < 0.05 * column_changes.mean()
    return bool(rows_repeat and columns_repeat)


def create_test_images(color_shape: Sequence[int], depth_shape: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Return uint8 (H, W, channels) color and float32 depth of a noisy wall with boxes, shadows and dropouts."""

    def compute_coordinates(shape: Sequence[int]) -> tuple[Tensor, Tensor]:
        y, x = ((torch.arange(size) + 0.5) / size for size in shape[:2])
        return y[:, None], x

    def is_on_box(y: Tensor, x: Tensor) -> Tensor:
        return ((x + 0.1 * y) % 0.5 > 0.28) & ((y + 0.45) % 0.5 > 0.25)

    y, x = compute_coordinates(color_shape)
    texture = 20 * (40 * x + 25 * y).sin()
    levels = ((210, 90), (60, 140), (40, 170), (200, 200))[: color_shape[2]]
    color = torch.stack([texture + torch.where(is_on_box(y, x), box, wall) for box, wall in levels], -1)

    y, x = compute_coordinates(depth_shape)
    wall = torch.where(is_on_box(y, x + 0.03), math.nan, 2.5 + 0.6 * x - 0.4 * y)
    dropout, noise = torch.rand(2, *depth_shape, generator=torch.Generator().manual_seed(0))
    depth = torch.where(is_on_box(y, x), 0.9 + 0.2 * y, wall) * (1 + 0.003 * noise)
    return color.to(torch.uint8), depth.masked_fill(dropout < 0.005, math.nan)


def check_agreement(actual: Tensor, expected: Tensor, max_fraction: float = 0.002, tolerance: float = 1e-4) -> None:
    """Raise MismatchError if more than `max_fraction` of the values differ by over 0.5 % plus `tolerance`."""
    is_close = torch.isclose(actual.cpu().float(), expected.cpu().float(), rtol=0.005, atol=tolerance, equal_nan=True)
    if (fraction := float((~is_close).float().mean())) > max_fraction:
        raise MismatchError(f"{fraction:.2%} of the output of a test frame differs")
