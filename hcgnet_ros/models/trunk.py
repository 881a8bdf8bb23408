"""The trunk that all architectures but `published` share: a feature pyramid over cells of 4x4 pixels."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from hcgnet_ros.models.blocks import AAP, HAG, LDE, MCE, check_sizes, combine_upsampled

CELL_SIZE = 4


@dataclass(frozen=True)
class Architecture:
    """The channel count of each level, the dilations of each AFP, and the channel count of the output."""

    widths: tuple[int, ...] = (48, 48, 64)
    dilations: tuple[int, ...] = (1, 2)
    output_width: int = 64
    # The switches of the paper's ablation
    lde: bool = True
    hag: bool = True
    afp: bool = True

    def __post_init__(self) -> None:
        check_sizes("counts of widths and dilations", (len(self.widths), len(self.dilations)), 8)
        check_sizes("widths", (*self.widths, self.output_width), 512)
        check_sizes("dilations", self.dilations, 16)


def _create_conv(inputs: int, outputs: int, kernel: int = 3, stride: int = 1, dilation: int = 1) -> nn.Sequential:
    """Return a convolution with its activation."""
    padding = dilation * (kernel // 2)
    return nn.Sequential(nn.Conv2d(inputs, outputs, kernel, stride, padding, dilation), nn.ReLU(inplace=True))


class _Embedding(nn.Conv2d):
    """A 1x1 convolution from planar to channels-last memory. As a matrix product, it transposes without a copy."""

    def forward(self, planar: Tensor) -> Tensor:
        assert self.bias is not None
        weight = self.weight.flatten(1).T.expand(len(planar), -1, -1)
        cells = torch.bmm(planar.flatten(2).mT, weight).add_(self.bias)
        return cells.unflatten(1, planar.shape[2:]).permute(0, 3, 1, 2)


class AFP(nn.Module):
    """Attention-based feature projection, with one AAP and no change of size."""

    def __init__(self, width: int, dilations: tuple[int, ...]) -> None:
        super().__init__()
        self.mce = MCE((_create_conv(width, width, dilation=dilation) for dilation in dilations), concatenate=False)
        self.aap = AAP(_create_conv(width, width, stride=2), _create_conv(width, width, 1), max_attention=1.0)
        self.output = nn.Conv2d(width, width, 3, padding=1)

    def forward(self, features: Tensor) -> Tensor:
        """Return `features` plus their refinement."""
        return self.output(self.aap(self.mce(features))).add_(features)


def _create_hag(guide_width: int, width: int, max_gain: float | None) -> HAG:
    attention = nn.Conv2d(guide_width, 1, 1)
    hag = HAG(attention, nn.ReLU(inplace=True), guide_width, width, kernel=1, gain_bias=False, max_gain=max_gain)
    nn.init.zeros_(hag.gain.weight)
    return hag


class Trunk(nn.Module):
    """Maps color and relative depth features to one feature vector for each cell."""

    def __init__(
        self,
        architecture: Architecture,
        depth_channels: int,
        first_dilations: tuple[int, ...] = (),
        extra_output_channels: int = 0,
        color_channels: int = 3 * CELL_SIZE**2,
        max_gain: float | None = None,
    ) -> None:
        """Create the layers. Checkpoints depend on their order.

        Args:
            architecture: The sizes of the levels.
            depth_channels: The channel count of the depth input.
            first_dilations: Replaces `architecture.dilations` on the first level, which costs most.
            extra_output_channels: Added to `architecture.output_width`.
            color_channels: The channel count of the color input.
            max_gain: Bounds the gain of each HAG.
        """
        super().__init__()
        dilations = [first_dilations or architecture.dilations] + [architecture.dilations] * len(architecture.widths)
        widths = architecture.widths
        first_width = widths[0]
        lde_widths = widths[:2] if architecture.lde else ()
        color_level_count = len(widths if architecture.hag else lde_widths)
        self.embed_color = _Embedding(color_channels, first_width, 1) if color_level_count else nn.Identity()
        self.embed_depth = _Embedding(depth_channels, first_width, 1)
        downsampling_sizes = [(finer, coarser, 3, 2) for finer, coarser in zip(widths, widths[1:])]
        self.color_backbone = nn.ModuleList(
            _create_conv(*sizes)
            for sizes in [(first_width, first_width, 1, 1), *downsampling_sizes][:color_level_count]
        )
        self.depth_backbone = nn.ModuleList(
            _create_conv(*sizes) for sizes in [(first_width, first_width, 3, 1), *downsampling_sizes]
        )
        self.lde = nn.ModuleList(LDE(_create_conv(width, width, 1), width) for width in lde_widths)
        self.afp = nn.ModuleList(
            AFP(width, level_dilations) if architecture.afp else _create_conv(width, width)
            for width, level_dilations in zip(widths, dilations)
        )
        self.hag = nn.ModuleList(_create_hag(widths[-1], width, max_gain) for width in widths if architecture.hag)
        # Dense transfers: each level receives features from every coarser level.
        self.transfers = nn.ModuleList(
            nn.ModuleList(nn.Conv2d(coarser, width, 1) for coarser in widths[level + 1 :])
            for level, width in enumerate(widths)
        )
        self.output = _create_conv(
            (3 if lde_widths else 2) * first_width, architecture.output_width + extra_output_channels, 1
        )

    def forward(self, color: Tensor, depth: Tensor) -> Tensor:
        """Map two inputs of (batch, channels, rows, columns) to (batch, rows, columns, channels)."""
        color = self.embed_color(color)
        depth = self.embed_depth(depth)
        shortcuts = [color, depth] if self.lde else [depth]
        inputs = []
        for level, depth_block in enumerate(self.depth_backbone):
            depth = depth_block(depth)
            if level < len(self.color_backbone):
                color = self.color_backbone[level](color)
            if level < len(self.lde):
                depth = self.lde[level](color, depth)
            inputs.append(depth)

        results: list[Tensor] = []
        for level, features in reversed(list(enumerate(inputs))):
            for transfer, coarser in zip(self.transfers[level].children(), results):
                features = combine_upsampled(torch.add, features, transfer(coarser))
            features = self.afp[level](features)
            results.insert(0, self.hag[level](color, features) if self.hag else features)
        return self.output(torch.cat([results[0], *shortcuts], 1)).permute(0, 2, 3, 1)
