"""Conversions between external depth encodings and float32 meters with NaN for invalid pixels."""

from typing import Any

import numpy as np

from hcgnet_ros.utils.errors import InputError
from hcgnet_ros.utils.types import Array, DepthImage

INLIER_TOLERANCE = 0.02  # The largest relative error of a depth that counts as correct
SATURATED_DEPTH = 65535  # Stereo cameras write this for invalid pixels, and others write the largest float.
_MAX_PLAUSIBLE_DEPTH_M = 100
_MIN_GRAY_LEVEL_COUNT = 8


def convert_to_meters(image: Array, unit: float | None = None) -> DepthImage:
    """Convert raw depth to float32 meters.

    Args:
        image: Integer or float depth of any shape.
        unit: Meters per stored unit. By default, integers are millimeters and floats are meters.

    Returns:
        Depth in which zero, negative, saturated and +Inf values are NaN. -Inf (too near, REP 117) is kept.
    """
    is_integer = image.dtype.kind != "f"
    units_per_meter = 1 / unit if unit else 1000 if is_integer else 1
    with np.errstate(all="ignore"):
        depth: DepthImage = np.divide(image, np.float32(units_per_meter), dtype=np.float32)
    if is_integer:
        is_invalid = (image == SATURATED_DEPTH) | (image <= 0)
    else:
        is_invalid = (depth >= SATURATED_DEPTH) | (depth <= 0) & (depth > -np.inf)
    np.putmask(depth, is_invalid, np.float32("nan"))
    return depth


def convert_raw_depth(image: Array, unit: float | None) -> DepthImage:
    """Like `convert_to_meters`, but raise InputError for a visualization of depth or float millimeters."""
    if image.ndim != 2 or image.dtype.kind not in "uif" or image.itemsize == 1 or not image.size:
        channel_count = 1 if image.ndim == 2 else image.shape[2]
        raise InputError(
            f"it holds {channel_count} channel(s) of {image.dtype}, like a visualization of depth; "
            "depth is one channel of 16-bit millimeters or float meters"
        )
    if not unit and _is_depth_visualization(image):
        raise InputError("its values look like 8-bit or normalized gray levels. If they are depth, give --depth-unit")
    depth = convert_to_meters(image, unit)
    if image.dtype.kind == "f" and not unit:
        check_depth_in_meters(depth)
    return depth


def _is_depth_visualization(image: Array) -> bool:
    """Detect 8-bit values stored in a wider type, and values normalized to exactly 0 to 1."""
    stride = max(1, min(image.shape) // 64)
    values = np.unique(image[::stride, ::stride]).astype(np.float64)
    values = values[np.isfinite(values)]
    if len(values) < _MIN_GRAY_LEVEL_COUNT:
        return False
    if image.dtype.kind == "f" and values[-1] <= 1 and (np.nanmin(image), np.nanmax(image)) == (0, 1):
        return True
    candidates = (values / factor for factor in (1, 256, 257, 1 / 255))
    return any(levels[-1] < 255.5 and np.abs(levels - levels.round()).max() < 1e-4 for levels in candidates)


def check_depth_in_meters(depth: DepthImage) -> None:
    """Raise InputError if over 90 % of the valid depth exceeds 100 m, which means that it is in millimeters."""
    stride = max(1, min(depth.shape) // 32)
    subsampled = depth[::stride, ::stride]
    valid = subsampled[(subsampled < SATURATED_DEPTH) & (subsampled > 0)]
    if np.count_nonzero(valid > _MAX_PLAUSIBLE_DEPTH_M) > 0.9 * valid.size:
        raise InputError(f"float depth must be meters, but its median is {np.median(valid):.0f}: is it millimeters?")


def round_to_millimeters(depth: Any) -> Any:
    """Convert an array or tensor of meters to rounded float millimeters.

    Invalid values and those that overflow 16 bits become 0, since clipping them would invent a nearer surface.
    """
    millimeters = (depth * 1000).round()
    millimeters[~((millimeters > 0) & (millimeters < SATURATED_DEPTH))] = 0
    return millimeters


def convert_to_millimeters(depth: DepthImage) -> Array:
    """Return `round_to_millimeters(depth)` as uint16."""
    return np.asarray(round_to_millimeters(depth), np.uint16)


def count_uint16_overflows(depth: DepthImage) -> int:
    """Count the pixels that are too far for 16-bit millimeters."""
    return int(np.count_nonzero(depth * 1000 >= SATURATED_DEPTH - 0.5))
