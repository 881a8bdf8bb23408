"""The cell layout of the `realtime` network, and the arithmetic that its stages share.

A cell is a block of 4x4 pixels. Tensors are (batch, cell rows, y, x, cell columns), where y and x index the pixel
within its cell, or a neighbor after `gather_neighbors`, and have size 1 for a per-cell value. Logits are base 2.
The last axis is the long one, which a compiler vectorizes.
"""

import math
from collections.abc import Iterable, Sequence
from functools import reduce
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from hcgnet_ros.utils.image_ops import materialize, max_filter, pad_border

CELL_SIZE = 4
COLOR_WEIGHT = 0.045  # Logits per gray level of color distance, before the network scales it
MASKED_LOGIT = -1e9
_MIN_LOGIT = -40.0  # Arithmetic on denormal numbers is slow.
_MAX_CELL_COUNT = 26_000  # Above 848x480


class Layout(NamedTuple):
    """The position of each predicted pixel in the depth image."""

    rows: Tensor  # (cell rows, y): the row of the pixel's own depth pixel
    columns: Tensor  # (x, cell columns)
    row_offsets: Tensor  # From the center of that depth pixel to the pixel, in depth pixels
    column_offsets: Tensor
    rows_inside: Tensor  # 0 for the padding of the last cells, else 1
    columns_inside: Tensor
    scale_factor: Tensor  # Predicted pixels per depth pixel

    @property
    def inside(self) -> Tensor:
        """0 for the pixels that pad the last cells, else 1."""
        return self.rows_inside * self.columns_inside

    def select_columns(self, image: Tensor, offset: int = 0) -> Tensor:
        """Convert (..., h, w) to (..., h, x, cell columns), reading `offset` columns right of each pixel's own."""
        index = (self.columns + offset).flatten().expand(*image.shape[:-1], -1)
        return materialize(materialize(image).gather(-1, index)).unflatten(-1, self.columns.shape)

    def select_rows(self, lines: Tensor, offset: int = 0) -> Tensor:
        """Convert the result of `select_columns` to the cell layout, reading `offset` rows below each pixel's own."""
        return lines.index_select(1, (self.rows + offset).flatten()).unflatten(1, self.rows.shape)

    def resample(self, image: Tensor) -> Tensor:
        """Give each pixel the value of its own depth pixel in `image`, (batch, h, w)."""
        return self.select_rows(self.select_columns(image))

    def resample_corners(self, corners: Tensor) -> Tensor:
        """Give each pixel the value at the closest corner of its depth pixel. `corners` is (batch, h + 1, w + 1)."""
        rows = self.rows + (self.row_offsets[..., 0, 0] > 0)
        columns = self.columns + (self.column_offsets > 0)
        return self._replace(rows=materialize(rows), columns=materialize(columns)).resample(corners)


def choose_stride(height: int, width: int) -> int:
    """Return the distance between the rows and columns that the network predicts, which bounds its cost."""
    return math.ceil(math.sqrt(height * width / _MAX_CELL_COUNT) / CELL_SIZE)


def build_layout(
    shape: Sequence[int], depth_shape: Sequence[int], device: torch.device, stride: int = 1, cell_size: int = CELL_SIZE
) -> Layout:
    """Locate every `stride`th row and column of an image of `shape` in a depth image of `depth_shape`."""

    def locate_pixels(pixel_count: int, depth_count: int) -> list[Tensor]:
        pixels = torch.arange(0, pixel_count + -pixel_count % (cell_size * stride), stride, device=device)
        position = (2 * pixels + 1) * depth_count  # In units of 1 / (2 * pixel_count) depth pixels, so that it is exact
        indices = (position // (2 * pixel_count)).clamp(max=depth_count - 1)
        offsets = ((position - (2 * indices + 1) * pixel_count) / (2 * pixel_count)).clamp(max=0.5)
        return [values.view(-1, cell_size) for values in (indices, offsets, (pixels < pixel_count).float())]

    rows, row_offsets, rows_inside = locate_pixels(shape[0], depth_shape[0])
    columns, column_offsets, columns_inside = (
        values.T.contiguous() for values in locate_pixels(shape[1], depth_shape[1])
    )
    scale_factor = torch.full((), math.sqrt(math.prod(shape) / math.prod(depth_shape)) / stride, device=device)
    row_offsets, rows_inside = row_offsets[..., None, None], rows_inside[..., None, None]
    return Layout(rows, columns, row_offsets, column_offsets, rows_inside, columns_inside, scale_factor)


def split_into_cells(image: Tensor) -> Tensor:
    """Convert (..., height, width) to the cell layout, padding the last cells with 0."""
    padded = F.pad(image, (0, -image.shape[-1] % CELL_SIZE, 0, -image.shape[-2] % CELL_SIZE))
    return materialize(padded.unflatten(-1, (-1, CELL_SIZE)).unflatten(-3, (-1, CELL_SIZE)).transpose(-1, -2))


def merge_cells(cells: Tensor) -> Tensor:
    """Convert the cell layout to (..., height, width), including the padding."""
    if cells.shape[-2] == 1:
        return cells[..., 0, 0, :]
    return torch.stack(materialize(cells).unbind(-2), -1).flatten(-2).flatten(-3, -2)


def gather_neighbors(cells: Tensor, radius: int = 1, dilation: int = 1) -> Tensor:
    """Put the neighbors of each per-cell value on the y and x axes. Those outside the image are 0."""
    margin = radius * dilation
    windows = pad_border(cells[:, :, 0, 0], margin).unfold(1, 2 * margin + 1, 1).unfold(2, 2 * margin + 1, 1)
    return windows[..., ::dilation, ::dilation].permute(0, 1, 3, 4, 2).contiguous()


def max_over_neighbors(cells: Tensor, radius: int) -> Tensor:
    """Return the maximum of a per-cell value within `radius` cells."""
    return max_filter(cells[:, :, 0, 0], radius)[:, :, None, None]


def sum_over_cell(values: Tensor) -> Tensor:
    """Sum over the y and x axes."""
    return values.sum((2, 3), keepdim=True)


def max_over_cell(values: Tensor) -> Tensor:
    """Return the maximum over the y and x axes."""
    return values.amax((2, 3), keepdim=True)


def list_offsets(size: int, like: Tensor) -> tuple[Tensor, Tensor]:
    """Return the y and x offsets from the center of a `size` x `size` window, on the device of `like`."""
    steps = torch.arange(size, device=like.device) - (size - 1) / 2
    return steps[:, None, None], steps[:, None]


def sum_tensors(tensors: Iterable[Tensor]) -> Tensor:
    """Return the elementwise sum."""
    return reduce(torch.add, tensors)


def to_positive_scale(output: Tensor) -> Tensor:
    """Map a network output to a factor from 1/64 to 64, which is 1 for an output of 0."""
    return output.clamp(-6, 6).exp2()


def exp2_clamped(logit: Tensor) -> Tensor:
    """Return the unnormalized softmax weight of `logit`."""
    return logit.clamp(min=_MIN_LOGIT).exp2()


def pack_rgb(red: Tensor, green: Tensor, blue: Tensor) -> Tensor:
    """Pack integer channels from 0 to 255 into one float32, so that a color is gathered in one operation."""
    return blue.float().add(green, alpha=2**8).add(red, alpha=2**16)


def unpack_rgb(packed_rgb: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Invert `pack_rgb`."""
    red = (packed_rgb * 2**-16).floor()
    red_green = (packed_rgb * 2**-8).floor()
    return red, red_green.sub(red, alpha=256), packed_rgb.sub(red_green, alpha=256)


def compute_color_distance(first: Iterable[Tensor], second: Iterable[Tensor]) -> Tensor:
    """Return the L1 distance in gray levels, at most 255, between two colors given as three channels each."""
    return sum_tensors((one - other).abs() for one, other in zip(first, second)).clamp(max=255)
