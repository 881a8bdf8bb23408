"""Small image operations over the last two dimensions of a tensor: morphology, resampling and blurring."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor

_compiler_hints_enabled = True


@contextmanager
def disable_compiler_hints() -> Iterator[None]:
    """Make `materialize` add nothing to a traced graph. ONNX would turn each hint into a large Gather."""
    global _compiler_hints_enabled
    _compiler_hints_enabled = False
    try:
        yield
    finally:
        _compiler_hints_enabled = True


def materialize(values: Tensor) -> Tensor:
    """Return `values` unchanged. A compiler stores them here, and does not recompute them for each of their readers."""
    values = values.contiguous()
    return values.as_strided(values.shape, values.stride()) if _compiler_hints_enabled else values


def pad_border(image: Tensor, width: int, value: float = 0) -> Tensor:
    """Return `image` with a border of `width` pixels of `value`."""
    return materialize(F.pad(image, (width,) * 4, value=value))


def min_filter(image: Tensor, radius: int) -> Tensor:
    """Return the minimum within `radius` rows and columns of each pixel. Pixels outside the image are ignored."""
    return _reduce_windows(torch.minimum, pad_border(image, radius, math.inf), 2 * radius + 1)


def max_filter(image: Tensor, radius: int) -> Tensor:
    """Return the maximum within `radius` rows and columns of each pixel. Pixels outside the image are ignored."""
    return _reduce_windows(torch.maximum, pad_border(image, radius, -math.inf), 2 * radius + 1)


def _reduce_windows(combine: Callable[[Tensor, Tensor], Tensor], image: Tensor, window_size: int) -> Tensor:
    """Reduce square windows by doubling their size, which on a CPU is much faster than max pooling."""
    size = 1
    while size < window_size:
        shift = min(size, window_size - size)
        image = materialize(image)
        image = combine(image[..., shift:, :], image[..., :-shift, :])
        image = combine(image[..., shift:], image[..., :-shift])
        size += shift
    return image


def select_pixels(image: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """Return `image[..., rows[:, None], columns]`. The slow gather along the columns runs on the fewer rows."""
    if len(rows) < image.shape[-2]:
        image = materialize(image.index_select(-2, rows))
        return image.gather(-1, columns.expand(*image.shape[:-1], -1))
    return materialize(materialize(image).gather(-1, columns.expand(*image.shape[:-1], -1))).index_select(-2, rows)


def resize_nearest(image: Tensor, shape: Sequence[int]) -> Tensor:
    """Resize to `shape`, (rows, columns). Each output pixel takes the input pixel that contains its center."""
    if tuple(image.shape[-2:]) == tuple(shape):
        return image
    rows, columns = (
        (2 * torch.arange(size, device=image.device) + 1) * count // (2 * size)
        for size, count in zip(shape, image.shape[-2:])
    )
    return select_pixels(image, materialize(rows), materialize(columns))


def blur_binomial(image: Tensor) -> Tensor:
    """Convolve with the 3x3 binomial kernel, unnormalized: its sum is 16. Pixels outside the image are zero."""
    image = pad_border(image, 1)
    image = (image[..., 2:, :] + image[..., :-2, :]).add_(image[..., 1:-1, :], alpha=2)
    return materialize((image[..., 2:] + image[..., :-2]).add_(image[..., 1:-1], alpha=2))
