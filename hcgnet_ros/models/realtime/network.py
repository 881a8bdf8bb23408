"""The `realtime` HCGNet. One set of weights serves every scale factor."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from hcgnet_ros.models.blocks import check_sizes
from hcgnet_ros.models.realtime.cells import (
    CELL_SIZE,
    Layout,
    build_layout,
    choose_stride,
    compute_color_distance,
    max_over_cell,
    max_over_neighbors,
    merge_cells,
    unpack_rgb,
)
from hcgnet_ros.models.realtime.estimates import (
    CELL_OUTPUT_COUNT,
    FIT_OUTPUT_COUNT,
    FUSION_TOLERANCE,
    PIXEL_OUTPUT_COUNT,
    DepthEstimate,
    NeighborOutputs,
    PlaneFit,
    PlaneOutputs,
    aggregate_neighbors,
    aggregate_planes,
    evaluate_planes,
    fit_planes,
    fuse_estimates,
)
from hcgnet_ros.models.realtime.inputs import (
    CENTER_INDEX,
    SHAPE_CHANNEL_COUNT,
    WINDOW_CHANNEL_COUNT,
    PreprocessedInputs,
    Window,
    build_input_features,
    find_fillable_pixels,
    is_coarse,
    preprocess_inputs,
)
from hcgnet_ros.models.realtime.postprocessing import find_shadow_pixels, restore_foreground, upsample_guided
from hcgnet_ros.models.trunk import Architecture, Trunk
from hcgnet_ros.utils.image_ops import materialize

_PLANE_FEATURE_COUNT = 24
_RESTORED_CONFIDENCE = 0.5
_DISAGREEMENT_PENALTY = 0.8  # Confidence logits, where the two estimates differ by FUSION_TOLERANCE
_FILLED_PIXEL_WEIGHT = 0.2  # In a plane fit, of a pixel whose own depth pixel is invalid


@dataclass(frozen=True)
class RealtimeArchitecture(Architecture):
    """The trunk's settings, with separate dilations for its first level. Releases 0.1 and 0.2 had no `planes`."""

    first_dilations: tuple[int, ...] = (1,)
    planes: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_sizes("first_dilations and their count", (*self.first_dilations, len(self.first_dilations)), 16)


class HeadOutputs(NamedTuple):
    """Float32 (batch, cell rows, channels, cell columns). A network without planes has only the first."""

    neighbors: Tensor
    plane_pixels: Tensor | None = None
    plane_cells: Tensor | None = None


class Prediction(NamedTuple):
    """The outputs, and the intermediate results that the loss needs, in the cell layout."""

    estimate: DepthEstimate
    confidence_logit: Tensor  # Of "within 2 % of the true depth"
    keep_logit: Tensor  # Positive where a depth has a lower expected cost than a hole
    neighbor_estimate: DepthEstimate
    plane_estimate: DepthEstimate | None = None
    plane_fit: PlaneFit | None = None
    plane_candidates: Sequence[Tensor] = ()
    use_plane_logit: Tensor | None = None


class _Head(nn.Linear):
    """Maps channels-last features to `output_count` values for each of `cell_size` x `cell_size` pixels."""

    def __init__(self, feature_count: int, output_count: int, cell_size: int = 1) -> None:
        super().__init__(feature_count, output_count * cell_size**2)
        self._cell_size = cell_size

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.weight)
        nn.init.zeros_(self.bias)

    def forward(self, features: Tensor) -> Tensor:
        weight, bias = (  # Stored weights list a cell's pixels in column-major order.
            parameter.unflatten(0, (-1, self._cell_size, self._cell_size)).transpose(1, 2).flatten(0, 2)
            for parameter in (self.weight, self.bias)
        )
        lines = features.flatten(0, 1).mT
        outputs = torch.bmm(weight.expand(len(lines), -1, -1), lines).float() + bias[:, None].float()
        return outputs.unflatten(0, features.shape[:2])


class RealtimeHCGNet(nn.Module):
    """Selects a surface for each pixel among its 3x3 depth pixels and among the planes of its closest cells."""

    def __init__(self, architecture: RealtimeArchitecture) -> None:
        super().__init__()
        self.architecture = architecture
        planes, width = architecture.planes, architecture.output_width
        depth_channels = WINDOW_CHANNEL_COUNT + planes * SHAPE_CHANNEL_COUNT
        self.trunk = Trunk(architecture, depth_channels, architecture.first_dilations, planes * _PLANE_FEATURE_COUNT)
        self.head = _Head(width, len(NeighborOutputs._fields), CELL_SIZE)
        if planes:
            self.place_head = _Head(width + _PLANE_FEATURE_COUNT, PIXEL_OUTPUT_COUNT, CELL_SIZE)
            self.cell_head = _Head(_PLANE_FEATURE_COUNT, CELL_OUTPUT_COUNT + FIT_OUTPUT_COUNT)

    def forward(self, color: Tensor, depth: Tensor) -> tuple[Tensor, Tensor]:
        """Upsample `depth`, (batch, h, w) in meters, to the size of `color`, RGB (batch, H, W, 3) from 0 to 255.

        Returns depth with NaN for invalid, and confidence from 0 to 1, each (batch, H, W).
        """
        return self.upsample(color, depth, self.build_layouts(color, depth))

    def build_layouts(self, color: Tensor, depth: Tensor) -> list[Layout]:
        """Return the layout of the predicted pixels and, if those are not all pixels, a second one of all pixels."""
        arguments = color.shape[1:3], depth.shape[1:], depth.device
        stride = self._choose_stride(color)
        return [build_layout(*arguments, stride), *([build_layout(*arguments, cell_size=1)] if stride > 1 else [])]

    def _choose_stride(self, color: Tensor) -> int:
        return choose_stride(*color.shape[1:3]) if self.architecture.planes else 1

    def upsample(self, color: Tensor, depth: Tensor, layouts: Sequence[Layout]) -> tuple[Tensor, Tensor]:
        """Compute `forward`, given the results of `build_layouts`."""
        height, width = color.shape[1:3]
        planes = self.architecture.planes
        layout = layouts[0]
        inputs = preprocess_inputs(color, depth, layout, self._choose_stride(color), planes)
        outputs = self.run_layers(*build_input_features(inputs, planes, self.head.weight.dtype))
        prediction = decode_outputs(outputs, inputs.window, inputs.color, layout.inside)

        is_kept = prediction.estimate.valid & (prediction.keep_logit > 0) & find_fillable_pixels(depth, layout)
        if planes and is_coarse(width, depth.shape[2]):
            is_kept = is_kept & ~find_shadow_pixels(depth, inputs.window, layout)
        unmasked = materialize(prediction.estimate.inverse_depth)
        inverse_depth = materialize(unmasked.where(is_kept, 0))
        confidence = prediction.confidence_logit.sigmoid().where(is_kept, 0)
        if planes:
            inverse_depth, confidence = _postprocess(inverse_depth, unmasked, confidence, inputs, depth, layouts[-1])
        output = torch.where(inverse_depth > 0, 1 / inverse_depth, torch.nan)
        return merge_cells(output)[:, :height, :width], merge_cells(confidence)[:, :height, :width]

    def run_layers(self, color_features: Tensor, depth_features: Tensor) -> HeadOutputs:
        """Run all learned layers on the results of `build_input_features`. Only these may run in half precision."""
        features = self.trunk(color_features, depth_features)
        width = self.architecture.output_width
        neighbor_outputs = self.head(features[..., :width])
        if not self.architecture.planes:
            return HeadOutputs(neighbor_outputs)
        return HeadOutputs(neighbor_outputs, self.place_head(features), self.cell_head(features[..., width:]))


def decode_outputs(outputs: HeadOutputs, window: Window, color: Tensor, inside: Tensor) -> Prediction:
    """Compute the estimates that `outputs` parameterize. `inside` is 0 for the pixels that pad the last cells."""

    def split_pixel_outputs(channels: Tensor) -> Sequence[Tensor]:
        return channels.unflatten(2, (-1, CELL_SIZE, CELL_SIZE)).unbind(2)

    def compute_logits(estimate: DepthEstimate) -> tuple[Tensor, Tensor]:
        penalty = 4 * estimate.confidence_penalty
        return neighbor_outputs.confidence_logit - penalty, neighbor_outputs.keep_logit - penalty

    neighbor_outputs = NeighborOutputs(*split_pixel_outputs(outputs.neighbors))
    neighbor_estimate = aggregate_neighbors(neighbor_outputs, window)
    if outputs.plane_pixels is None or outputs.plane_cells is None:
        return Prediction(neighbor_estimate, *compute_logits(neighbor_estimate), neighbor_estimate)

    cell_outputs, fit_outputs = outputs.plane_cells[:, :, :, None].split([CELL_OUTPUT_COUNT, FIT_OUTPUT_COUNT], 2)
    plane_outputs = PlaneOutputs(*split_pixel_outputs(outputs.plane_pixels), *cell_outputs.split(1, 2))
    measured = window.valid[CENTER_INDEX]
    weight = materialize(inside * torch.where(measured, 1, _FILLED_PIXEL_WEIGHT * neighbor_estimate.valid))
    fit = fit_planes(fit_outputs, neighbor_estimate.inverse_depth.detach(), weight, color)
    candidates = evaluate_planes(fit.planes)
    plane_estimate = aggregate_planes(plane_outputs, fit, candidates, neighbor_estimate, color)
    estimate = fuse_estimates(plane_outputs, neighbor_estimate, plane_estimate, measured)

    confidence_logit, keep_logit = compute_logits(estimate)
    difference = (plane_estimate.inverse_depth / neighbor_estimate.inverse_depth - 1).abs().detach()
    confidence_logit = confidence_logit - _DISAGREEMENT_PENALTY * (difference / FUSION_TOLERANCE).clamp(max=1)
    intermediate = neighbor_estimate, plane_estimate, fit, candidates, plane_outputs.use_plane_logit
    return Prediction(estimate, confidence_logit, keep_logit, *intermediate)


def _postprocess(
    inverse_depth: Tensor,
    unmasked: Tensor,
    confidence: Tensor,
    inputs: PreprocessedInputs,
    depth: Tensor,
    layout: Layout,
) -> tuple[Tensor, Tensor]:
    """Complete a strided prediction, and restore the measured foreground. `layout` is of all pixels."""
    _, height, width = inputs.packed_rgb.shape
    nearest_output = max_over_neighbors(max_over_cell(inverse_depth), 1)
    color_distance = inputs.window.color_distances[CENTER_INDEX]
    if inputs.stride > 1:
        inverse_depth, confidence = upsample_guided(inverse_depth, confidence, inputs, depth, layout)
        unmasked = inverse_depth
        span = inputs.stride * CELL_SIZE
        nearest_output = materialize(nearest_output.repeat_interleave(span, -1)[..., :width])
        nearest_output = nearest_output.repeat_interleave(span, 1)[:, :height]
        color = unpack_rgb(inputs.packed_rgb[:, :, None, None])
        color_distance = compute_color_distance(color, unpack_rgb(layout.resample(inputs.depth_pixel_rgb)))
    restored = restore_foreground(
        inverse_depth, unmasked, nearest_output, depth, color_distance, layout, (height, width), inputs.stride
    )
    restored = materialize(restored)
    return restored, confidence.where(restored == inverse_depth, _RESTORED_CONFIDENCE)
