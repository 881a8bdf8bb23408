"""OpenCV resizing with sizes in NumPy's order."""

import cv2

from hcgnet_ros.utils.types import Array


def resize_image(image: Array, shape: tuple[int, ...], interpolation: int) -> Array:
    """Resize to `shape`, (rows, columns, ...), with one of the `cv2.INTER_*` methods."""
    return cv2.resize(image, (shape[1], shape[0]), interpolation=interpolation)


def resize_nearest(image: Array, shape: tuple[int, ...]) -> Array:
    """Resize to `shape`, (rows, columns, ...). Each output pixel takes the input pixel that contains its center."""
    return resize_image(image, shape, cv2.INTER_NEAREST_EXACT)
