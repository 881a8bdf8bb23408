"""The modules of the HCGNet paper. Each architecture supplies its own layers. Tensors are (batch, channels, h, w)."""

from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor, nn

from hcgnet_ros.utils.errors import InputError


def disable_autocast(like: Tensor) -> torch.autocast:
    """Return a context that suspends mixed precision on the device of `like`, for arithmetic on depth itself."""
    return torch.autocast("cuda" if like.is_cuda else "cpu", enabled=False)


def combine_upsampled(combine: Callable[[Tensor, Tensor], Tensor], fine: Tensor, coarse: Tensor) -> Tensor:
    """Return `combine(fine, coarse)` with `coarse` upsampled by nearest neighbor. An integer factor needs no copy."""
    height, width = fine.shape[2:]
    rows, columns = coarse.shape[2:]
    if (height, width) == (rows, columns):
        return combine(fine, coarse)
    if height % rows or width % columns:
        return combine(fine, nn.functional.interpolate(coarse, (height, width)))
    blocks = fine.permute(0, 2, 3, 1).unflatten(2, (columns, -1)).unflatten(1, (rows, -1))
    combined = combine(blocks, coarse.permute(0, 2, 3, 1)[:, :, None, :, None])
    return combined.flatten(3, 4).flatten(1, 2).permute(0, 3, 1, 2)


class LDE(nn.Module):
    """Low-level detail embedding: adds color detail where it agrees with the depth features."""

    def __init__(self, mapping: nn.Module, width: int) -> None:
        super().__init__()
        self.mapping = mapping
        self.disagreement = nn.Conv2d(width, width, 1)

    def forward(self, color: Tensor, depth: Tensor) -> Tensor:
        """Return the `depth` features plus the gated `color` features of the same shape."""
        mask = torch.sigmoid(self.disagreement(self.mapping(depth) - self.mapping(color)))
        return torch.addcmul(depth, mask, color)


class HAG(nn.Module):
    """High-level abstract guidance: the top color features modulate one level's depth features.

    The paper's convolution over combined is split in two, so that the guide's half can run on a coarser grid.
    """

    def __init__(
        self,
        attention: nn.Module,
        activation: nn.Module,
        guide_width: int,
        width: int,
        kernel: int,
        gain_bias: bool,
        max_gain: float | None = None,
    ) -> None:
        super().__init__()
        self._limit_gain = nn.Hardtanh(-max_gain, max_gain) if max_gain else nn.Identity()
        self.attention = attention
        self.from_guide = nn.Conv2d(guide_width, width, kernel, padding=kernel // 2, bias=False)
        self.from_depth = nn.Conv2d(width, width, kernel, padding=kernel // 2)
        self.activation = activation
        self.gain = nn.Conv2d(width, width, 1, bias=gain_bias)

    def forward(self, guide: Tensor, depth: Tensor) -> Tensor:
        """Return the `depth` features, scaled by a gain that also depends on `guide`, which may be coarser."""
        guide = self.from_guide(torch.addcmul(guide, torch.sigmoid(self.attention(guide)), guide))
        combined = combine_upsampled(torch.add, self.from_depth(depth), guide)
        return torch.addcmul(depth, depth, self._limit_gain(self.gain(self.activation(combined))))


class MCE(nn.Module):
    """Multi-scale content enhancement: dilated convolutions, densely connected by concatenation or by addition."""

    def __init__(self, stages: Iterable[nn.Module], concatenate: bool) -> None:
        super().__init__()
        self.stages = nn.ModuleList(stages)
        self._concatenate = concatenate

    def forward(self, features: Tensor) -> Tensor:
        """Apply the stages in order."""
        for stage in self.stages:
            features = torch.cat([features, stage(features)], 1) if self._concatenate else features + stage(features)
        return features


class AAP(nn.Module):
    """Adaptive attention projection: amplifies features where their down- and up-projection exceeds them."""

    def __init__(self, down: nn.Module, up: nn.Module, max_attention: float) -> None:
        super().__init__()
        self.down = down
        self.up = up
        self._max_attention = max_attention

    def forward(self, features: Tensor) -> Tensor:
        """Scale `features` by 1 plus the clamped projection error."""
        error = combine_upsampled(
            lambda original, projected: projected - original, features, self.up(self.down(features))
        )
        return torch.addcmul(features, features, nn.functional.hardtanh(error, 0.0, self._max_attention))


def check_sizes(name: str, sizes: Sequence[int], max_size: int) -> None:
    """Raise InputError unless all `sizes` of the architecture field `name` are integers from 1 to `max_size`."""
    if not all(type(size) is int and 1 <= size <= max_size for size in sizes):
        raise InputError(f"architecture {name} must be integers from 1 to {max_size}, got {str(list(sizes))[:80]}")
