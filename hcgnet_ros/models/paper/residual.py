"""The shared trunk with a residual head, for the paper's task."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hcgnet_ros.models.blocks import disable_autocast
from hcgnet_ros.models.paper.bicubic import Resamplers, get_resamplers
from hcgnet_ros.models.trunk import CELL_SIZE, Architecture, Trunk
from hcgnet_ros.utils.errors import InputError

_WINDOW_SIZE = 5  # Depth pixels
_MIN_DEPTH_RMS = 0.002
_MIN_COLOR_RMS = 0.02


@dataclass(frozen=True)
class ResidualArchitecture(Architecture):
    """The trunk's settings and the scale factor."""

    widths: tuple[int, ...] = (64, 64, 64)
    scale: int = 4
    exact_input: bool = True  # Makes the downsampled output equal the input, which is wrong for a rounded input.

    def __post_init__(self) -> None:
        super().__post_init__()
        if type(self.scale) is not int or self.scale not in (4, 8, 16):
            raise InputError(f"the residual network's scale must be 4, 8 or 16, not {self.scale}")


class ResidualHCGNet(nn.Module):
    """Predicts a residual over bicubic upsampling, in units of the local depth variation."""

    def __init__(self, architecture: ResidualArchitecture) -> None:
        super().__init__()
        self.architecture = architecture
        self._detail_channels = 3 if architecture.lde else 0  # Without LDE, no color detail reaches the output.
        output_count = (1 + self._detail_channels) * CELL_SIZE**2
        self.trunk = Trunk(architecture, _WINDOW_SIZE**2 + 3 + output_count)
        self.head = nn.Linear(architecture.output_width, output_count)
        nn.init.zeros_(self.head.weight)
        nn.init.zeros_(self.head.bias)
        # A CUDA graph holds no references to the tensors that it reads, and their cache may drop them.
        self._captured_resamplers: dict[int, Resamplers] = {}

    def forward(self, color: Tensor, depth: Tensor) -> Tensor:
        """Map RGB (batch, 3, H, W) and depth (batch, 1, h, w), both from 0 to 1, to depth (batch, 1, H, W).

        In evaluation mode, the result is the mean of the predictions for the image and for its mirror image.
        """
        resamplers = get_resamplers(*depth.shape[2:], self.architecture.scale, depth.device)
        if _is_capturing_graph(depth):
            self._captured_resamplers[id(resamplers)] = resamplers
        output = self._predict_depth(color, depth, resamplers)
        if self.training:
            return output
        return (output + self._predict_depth(color.flip(3), depth.flip(3), resamplers).flip(3)) / 2

    def _predict_depth(self, color: Tensor, depth: Tensor, resamplers: Resamplers) -> Tensor:
        downsample, _, upsample_consistent, upsample_bilinear = resamplers
        with disable_autocast(depth):
            window = F.unfold(F.pad(depth, (_WINDOW_SIZE // 2,) * 4, mode="replicate"), _WINDOW_SIZE)
            differences = window.unflatten(2, depth.shape[2:]) - depth
            input_rms = (differences.square().mean(1, keepdim=True) + _MIN_DEPTH_RMS**2).sqrt()
            depth_rms = upsample_bilinear(input_rms)
            estimate = upsample_consistent(depth)
            # Near an edge, the detail that downsampling removes from depth is nearly a multiple of the color's.
            detail = color - upsample_consistent(downsample(color))
            color_variance = downsample(detail.square().mean(1, keepdim=True)).relu() + _MIN_COLOR_RMS**2
            detail = (detail / upsample_bilinear(color_variance.sqrt()))[:, : self._detail_channels]
            depth_features = self._build_depth_features(depth, differences / input_rms, estimate, depth_rms, detail)

        dtype = self.head.weight.dtype
        color_features = F.pixel_unshuffle(color, CELL_SIZE) * 4 - 2
        outputs = self.head(self.trunk(color_features.to(dtype), depth_features.to(dtype)))
        outputs = F.pixel_shuffle(outputs.permute(0, 3, 1, 2).float().contiguous(), CELL_SIZE)

        with disable_autocast(depth):
            output = estimate + depth_rms * (outputs[:, :1] + 0.5 * (outputs[:, 1:] * detail).sum(1, keepdim=True))
            return output + upsample_consistent(depth - downsample(output)) if self.architecture.exact_input else output

    def _build_depth_features(
        self, depth: Tensor, differences: Tensor, estimate: Tensor, depth_rms: Tensor, detail: Tensor
    ) -> Tensor:
        """Return the trunk's depth input, (batch, channels, cell rows, cell columns), which has no absolute depth."""
        cell_count = self.architecture.scale // CELL_SIZE  # Across one depth pixel
        depth_rms = F.avg_pool2d(depth_rms, CELL_SIZE)
        depth, differences = (F.interpolate(image, scale_factor=cell_count) for image in (depth, differences))
        y, x = (
            (torch.arange(size, device=depth.device) % cell_count + 0.5) * 2 / cell_count - 1
            for size in depth.shape[2:]
        )
        features = [differences, depth_rms.log() / 2 + 2, y[:, None].expand_as(depth), x.expand_as(depth)]
        features.append((F.pixel_unshuffle(estimate, CELL_SIZE) - depth) / depth_rms)
        if self._detail_channels:
            features.append(F.pixel_unshuffle(detail, CELL_SIZE))
        return torch.cat(features, 1)


def _is_capturing_graph(tensor: Tensor) -> bool:
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()
