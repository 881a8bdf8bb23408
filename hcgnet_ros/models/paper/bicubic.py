"""The paper's antialiased bicubic resizing as matrices, so that a downsampling can also be inverted."""

from functools import lru_cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

PAPER_SCALES = (2, 4, 8, 16)


class Resampler(NamedTuple):
    """A separable linear resampling."""

    rows: Tensor  # (output rows, input rows)
    columns: Tensor  # (output columns, input columns)

    def __call__(self, image: Tensor) -> Tensor:
        """Resample the last two dimensions of `image`."""
        return self.rows @ image @ self.columns.T


class Resamplers(NamedTuple):
    """The resamplings between a depth image and its output."""

    downsample: Resampler
    upsample: Resampler
    upsample_consistent: Resampler  # `downsample` maps its result back to the input.
    upsample_bilinear: Resampler  # It has no overshoot.


@lru_cache(maxsize=4)
def get_resamplers(rows: int, columns: int, scale: int, device: torch.device) -> Resamplers:
    """Return the resamplers between `rows` x `columns` and `scale` times that size.

    The cache is bounded, so a caller that records a CUDA graph must keep a reference to the result.
    """
    with torch.inference_mode(False):  # Training may use the cached tensors later.
        pairs = zip(_build_axis_matrices(rows, scale), _build_axis_matrices(columns, scale))
        return Resamplers(*(Resampler(*(matrix.to(device) for matrix in pair)) for pair in pairs))


def _build_axis_matrices(size: int, scale: int) -> list[Tensor]:
    downsample = _build_matrix(size * scale, size, "bicubic")
    upsample = _build_matrix(size, size * scale, "bicubic")
    consistent = upsample @ torch.linalg.inv(downsample @ upsample)
    matrices = downsample, upsample, consistent, _build_matrix(size, size * scale, "bilinear")
    return [matrix.masked_fill(matrix.abs() < 1e-12, 0).float() for matrix in matrices]  # Denormals are slow.


def _build_matrix(input_size: int, output_size: int, mode: str) -> Tensor:
    identity = torch.eye(input_size, dtype=torch.float64)[None, None]
    return F.interpolate(identity, (output_size, input_size), mode=mode, antialias=True)[0, 0]
