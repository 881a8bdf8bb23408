"""Aliases for the NumPy arrays that cross module boundaries."""

from typing import Any

from numpy.typing import NDArray

Array = NDArray[Any]
RgbImage = Array  # (H, W, 3) uint8
DepthImage = Array  # (H, W) float32 meters along the optical axis, NaN where invalid
