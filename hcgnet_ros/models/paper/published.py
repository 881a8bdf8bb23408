"""HCGNet as its authors released it (Cong et al., IEEE TIM 2024)."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from hcgnet_ros.models.blocks import AAP, HAG, LDE, MCE, check_sizes, disable_autocast
from hcgnet_ros.models.paper.bicubic import PAPER_SCALES
from hcgnet_ros.utils.errors import InputError

_DILATIONS = (1, 2, 3, 4)
_LDE_LEVEL_COUNT = 2
_MAX_TILE_VALUE_COUNT = 64 * 640 * 480  # In one feature map. About 30 of them are resident at the peak.


@dataclass(frozen=True)
class PublishedArchitecture:
    """The defaults are the paper's. `lde` and `hag` are the switches of its ablation."""

    scale: int = 4
    levels: int = 5
    projections: int = 4  # AAP blocks on each level
    width: int = 64
    lde: bool = True
    hag: bool = True

    def __post_init__(self) -> None:
        if type(self.scale) is not int or self.scale not in PAPER_SCALES:
            raise InputError(f"the published network's scale must be 2, 4, 8 or 16, not {self.scale}")
        check_sizes("levels and projections", (self.levels, self.projections), 8)
        check_sizes("width", (self.width,), 256)


def _add_activation(layer: nn.Module) -> nn.Sequential:
    return nn.Sequential(layer, nn.PReLU())


def _create_conv(inputs: int, outputs: int, kernel: int = 3, dilation: int = 1) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, kernel, padding=dilation * (kernel // 2), dilation=dilation)


def _create_down_projection(width: int, scale: int) -> nn.Conv2d:
    return nn.Conv2d(width, width, scale + 4, scale, 2)


def _create_up_projection(width: int, scale: int) -> nn.Sequential:
    return _add_activation(nn.ConvTranspose2d(width, width, scale + 4, scale, 2))


def _create_backbone(inputs: int, width: int, levels: int) -> nn.ModuleList:
    def create_block(inputs: int, inner: int) -> nn.Sequential:
        return nn.Sequential(
            *map(
                _add_activation,
                (_create_conv(inputs, inner), _create_conv(inner, width), _create_conv(width, width, 1)),
            )
        )

    return nn.ModuleList(
        create_block(width, width) if level else create_block(inputs, 4 * width) for level in range(levels)
    )


class _Detail(nn.Module):
    """Upsamples the depth features to the color resolution, applies LDE, and downsamples them again."""

    def __init__(self, width: int, scale: int) -> None:
        super().__init__()
        self.up = _create_up_projection(width, scale)
        self.lde = LDE(
            nn.Sequential(_add_activation(_create_conv(width, width)), _add_activation(_create_conv(width, width, 1))),
            width,
        )
        self.down = _add_activation(_create_down_projection(width, scale))

    def forward(self, color: Tensor, depth: Tensor) -> Tensor:
        return self.down(self.lde(color, self.up(depth)))


class _SpatialAttention(nn.Conv2d):
    def __init__(self) -> None:
        super().__init__(2, 1, 7, padding=3)

    def forward(self, features: Tensor) -> Tensor:
        return super().forward(torch.cat([features.mean(1, keepdim=True), features.amax(1, keepdim=True)], 1))


class _AFP(nn.Module):
    """Attention-based feature projection, from the depth resolution to the color resolution."""

    def __init__(self, inputs: int, architecture: PublishedArchitecture) -> None:
        super().__init__()
        width, scale = architecture.width, architecture.scale
        stages = (
            _create_conv(inputs + index * width, width, dilation=dilation) for index, dilation in enumerate(_DILATIONS)
        )
        self.mce = MCE(map(_add_activation, stages), concatenate=True)
        self.merge = _create_conv(inputs + len(_DILATIONS) * width, width)
        self.up = _create_up_projection(width, scale)
        self.aap = nn.ModuleList(
            AAP(_add_activation(_create_down_projection(width, scale)), _create_up_projection(width, scale), math.inf)
            for _ in range(architecture.projections)
        )
        self.output = _add_activation(_create_conv(architecture.projections * width, width))

    def forward(self, features: Tensor) -> Tensor:
        projected = [self.up(self.merge(self.mce(features)))]
        for aap in self.aap:
            projected.append(aap(projected[-1]))
        concatenated = torch.cat(projected[1:], 1)
        projected.clear()  # This frees as much memory as the largest feature map takes.
        return self.output(concatenated)


class PublishedHCGNet(nn.Module):
    """The paper's network, which keeps every level at the depth resolution."""

    def __init__(self, architecture: PublishedArchitecture) -> None:
        super().__init__()
        self.architecture = architecture
        scale, levels, width = architecture.scale, architecture.levels, architecture.width
        lde_level_count = min(levels, _LDE_LEVEL_COUNT) if architecture.lde else 0
        self.depth_backbone = _create_backbone(1, width, levels)
        self.color_backbone = _create_backbone(3, width, levels if architecture.hag else lde_level_count)
        self.detail = nn.ModuleList(_Detail(width, scale) for _ in range(lde_level_count))
        self.afp = nn.ModuleList(_AFP((levels - level) * width, architecture) for level in range(levels))
        self.hag = nn.ModuleList(
            HAG(_SpatialAttention(), nn.PReLU(), width, width, kernel=3, gain_bias=True)
            for _ in range(levels if architecture.hag else 0)
        )
        self.transfers = nn.ModuleList(_create_down_projection(width, scale) for _ in range(1, levels))
        doublings = [(_create_conv(width, 4 * width), nn.PixelShuffle(2)) for _ in range(scale.bit_length() - 1)]
        self.shortcut = _add_activation(nn.Sequential(*(layer for doubling in doublings for layer in doubling)))
        self.output = _create_conv(width, 1, 1)

    def forward(self, color: Tensor, depth: Tensor) -> Tensor:
        """Map RGB (batch, 3, H, W) and depth (batch, 1, h, w), both from 0 to 1, to unclamped (batch, 1, H, W)."""
        skips = []
        inputs = []
        for level, depth_block in enumerate(self.depth_backbone):
            depth = depth_block(depth)
            if level < len(self.color_backbone):
                color = self.color_backbone[level](color)
            skips.append(depth)
            inputs.append(self.detail[level](color, depth) if level < len(self.detail) else depth)

        transferred: list[Tensor] = []
        for level in reversed(range(len(inputs))):
            features = self.afp[level](torch.cat([inputs[level], *transferred], 1))
            if self.hag:
                features = self.hag[level](color, features)
            if level:
                transferred.insert(0, self.transfers[level - 1](features) + skips[level])
        features = self.shortcut(skips[0]) + features
        with disable_autocast(depth):  # Half precision would quantize the depth.
            return self.output(features.float())


def run_in_tiles(network: PublishedHCGNet, color: Tensor, depth: Tensor) -> Tensor:
    """Run `network` on overlapping tiles, which bounds its memory, and cross-fade them so that no seam shows."""
    scale = network.architecture.scale
    max_pixel_count = _MAX_TILE_VALUE_COUNT // network.architecture.width // scale**2
    max_columns = math.isqrt(max_pixel_count * 4 // 3)
    max_rows = max_pixel_count // min(max_columns, depth.shape[3])
    overlap = min(max(16, 96 // scale), max_columns // 3)
    total = torch.zeros_like(color[:, :1])
    total_weight = torch.zeros_like(color[:1, :1])
    for rows, row_weights in _split_axis(depth.shape[2], max_rows, overlap, scale, depth.device):
        for columns, column_weights in _split_axis(depth.shape[3], max_columns, overlap, scale, depth.device):
            tile: tuple[Any, ...] = (..., *(slice(span.start * scale, span.stop * scale) for span in (rows, columns)))
            weight = row_weights[:, None] * column_weights
            total[tile] += network(color[tile], depth[..., rows, columns]) * weight
            total_weight[tile] += weight
    return total / total_weight


def _split_axis(
    length: int, max_size: int, overlap: int, scale: int, device: torch.device
) -> Iterator[tuple[slice, Tensor]]:
    """Yield equal spans that cover `length` depth pixels, each with the blend weights of its output pixels."""
    count = max(1, math.ceil((length - overlap) / (max_size - overlap)))
    size = math.ceil((length - overlap) / count) + overlap
    position = (torch.arange(size * scale, device=device) + 0.5) / (overlap * scale)
    # The outer quarter of the overlap, which the tile's zero padding corrupts, has no weight.
    weights = (2 * torch.minimum(position, position.flip(0)) - 0.5).clamp(1e-6, 1)
    for index in range(count):
        start = round(index * (length - size) / max(count - 1, 1))
        yield slice(start, start + size), weights
