"""Shifts the network's guide image by up to four pixels, to where its edges best match the depth's.

Calibration is seldom accurate to a pixel, and a guide that is two pixels off is worse than none. The depth and the
published color image are not moved.
"""

import math

import torch
from torch import Tensor

_MAX_SHIFT_PX = 4
_MAX_EDGE_COUNT = 2048
_SCAN_LINE_COUNT = 128
_MIN_EDGE_STEP = 0.04  # Log depth
_MAX_CONTRAST = 90.0  # Gray levels, so that a few strong edges do not decide alone
# A shift must raise the contrast across the depth edges by this fraction, plus this many standard errors.
_MIN_CONTRAST_GAIN = 0.01
_MIN_STANDARD_ERRORS = 1.6


def align_guide(color: Tensor, depth: Tensor) -> Tensor:
    """Return `color`, uint8 (H, W, 3), shifted onto the edges of `depth`, (h, w) of the same view."""
    height, width, _ = color.shape
    color = color.contiguous()
    column_shift = _estimate_shift(color, depth)
    row_shift = _estimate_shift(color.transpose(0, 1), depth.T)
    if color.is_cpu and not (column_shift or row_shift):  # On a GPU, this test would synchronize with the host.
        return color
    rows = (torch.arange(height, device=color.device) + row_shift).clamp_(0, height - 1)
    columns = (torch.arange(width, device=color.device) + column_shift).clamp_(0, width - 1)
    byte_columns = (3 * columns[:, None] + torch.arange(3, device=color.device)).flatten()
    return color.flatten(1).index_select(0, rows).gather(1, byte_columns.expand(height, -1)).view_as(color)


def _estimate_shift(color: Tensor, depth: Tensor) -> Tensor:
    """Return how many pixels to the right of the depth edges the color edges lie, or 0 without clear evidence."""
    height, width, _ = color.shape
    rows, columns = depth.shape
    shifts = torch.arange(-_MAX_SHIFT_PX, _MAX_SHIFT_PX + 1, device=color.device)
    if columns < 2:
        return shifts[_MAX_SHIFT_PX]
    stride = math.ceil(rows / _SCAN_LINE_COUNT)
    lines = depth[::stride]
    steps = (lines[:, 1:] / lines[:, :-1]).log_().abs_().nan_to_num_(0, 0, 0).flatten()
    steps, indices = steps.topk(min(_MAX_EDGE_COUNT, len(steps)), sorted=False)
    edge_columns = indices % (columns - 1)

    # Sample the color at the depth pixels on both sides of each edge, for every shift.
    y = ((indices // (columns - 1) * stride + 0.5) * (height / rows)).long()
    x = (edge_columns + torch.arange(2, device=color.device)[:, None] + 0.5) * (width / columns) - 0.5
    taps = x.floor().long() + torch.arange(-_MAX_SHIFT_PX, _MAX_SHIFT_PX + 2, device=color.device)[:, None, None]
    # Storage offsets are several times faster than indexing, and also work on the transposed image.
    offsets = taps.clamp_(0, width - 1).mul_(color.stride(1)).add_(y, alpha=color.stride(0)).flatten()
    storage = color.as_strided((color.numel(),), (1,))
    values = torch.stack([storage[channel:].gather(0, offsets) for channel in range(3)]).view(3, *taps.shape).float()
    left, right = torch.lerp(values[:, :-1], values[:, 1:], x - x.floor()).unbind(2)
    contrast = (left - right).abs_().sum(0).clamp_(max=_MAX_CONTRAST).mul_(steps > _MIN_EDGE_STEP)

    # A vertical edge gives the same evidence in every row, so each column counts as one observation.
    unshifted = contrast[_MAX_SHIFT_PX]
    gains = contrast.new_zeros(len(shifts), columns).index_add_(1, edge_columns, contrast - unshifted)
    total_gain = gains.sum(1)
    margin = _MIN_CONTRAST_GAIN * unshifted.sum() + _MIN_STANDARD_ERRORS * gains.square().sum(1).sqrt()
    return (shifts * (total_gain > margin)).gather(0, total_gain.argmax(0, keepdim=True))[0]
