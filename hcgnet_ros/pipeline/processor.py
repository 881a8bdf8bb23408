"""The steps of a frame that run on the device: rectify, register, upsample, filter and project.

Only a `fill_reach` above 2 synchronizes with the host. Otherwise one CUDA graph can hold all steps.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from hcgnet_ros.filters.guide_alignment import align_guide
from hcgnet_ros.filters.hole_filling import FILLED_CONFIDENCE, fill_enclosed_holes
from hcgnet_ros.filters.rotation import rotate_depth
from hcgnet_ros.filters.temporal import TemporalFilter
from hcgnet_ros.models.realtime.inputs import FILL_RADIUS
from hcgnet_ros.parameters.declarations import Settings
from hcgnet_ros.pipeline.frame_geometry import FrameGeometry, compute_scale_factor
from hcgnet_ros.pipeline.outputs import NETWORK_OUTPUTS, MaskValue, Output
from hcgnet_ros.pipeline.upsampling import UpsamplingModel
from hcgnet_ros.utils.image_ops import max_filter, resize_nearest
from hcgnet_ros.utils.units import round_to_millimeters

_THUMBNAIL_SIZE_PX = 100


class FrameTensors(NamedTuple):
    """The inputs of a frame. Each optional group enables its step."""

    color: Tensor  # uint8 (H, W, channels), as the camera sent it
    depth: Tensor  # (h, w) in meters, in the depth camera
    rotation: Tensor | None = None  # (3, 3): the correction of the registered depth
    too_near: Tensor | None = None  # Nonzero in the ROI's pixels that an unmeasurably near object may cover
    # The arguments of `TemporalFilter`
    previous_depth: Tensor | None = None
    previous_confidence: Tensor | None = None
    pixel_classes: Tensor | None = None
    camera_motion: Tensor | None = None


class FrameResult(NamedTuple):
    """The results of a frame, on the device."""

    outputs: dict[Output, Tensor]
    history: tuple[Tensor, Tensor] | None = None  # The ROI's depth and confidence, before the user's limits
    depth_thumbnail: Tensor | None = None  # For the diagnostics


@dataclass(frozen=True)
class FrameProcessor:
    """Computes `outputs` from `FrameTensors`. Equal processors run the same kernels on the same set of inputs."""

    geometry: FrameGeometry
    model: UpsamplingModel
    settings: Settings
    outputs: Output
    channel_order: str = "rgb"
    is_camera_moving: bool = False

    def __call__(self, inputs: FrameTensors) -> FrameResult:
        """Run the steps that the requested outputs need."""
        color = self.geometry.rectify(inputs.color, self.channel_order)
        outputs = {Output.COLOR: color}
        if self.outputs & ~Output.COLOR:
            registered = self.geometry.register(inputs.depth)
            if inputs.rotation is not None:
                registered = rotate_depth(registered, inputs.rotation, self.geometry.registered_camera)
            outputs[Output.REGISTERED_DEPTH] = registered
        history = thumbnail = None
        if self.outputs & NETWORK_OUTPUTS:
            history = self._upsample(color[self.geometry.roi.slices], registered, inputs)
            outputs |= self._derive_outputs(*history, color, registered)
            stride = math.ceil(max(self.geometry.camera.shape) / _THUMBNAIL_SIZE_PX)
            thumbnail = outputs[Output.DEPTH][::stride, ::stride]
        return FrameResult({key: tensor for key, tensor in outputs.items() if key & self.outputs}, history, thumbnail)

    def _upsample(self, color: Tensor, registered: Tensor, inputs: FrameTensors) -> tuple[Tensor, Tensor]:
        """Return the filtered depth and confidence of the ROI."""
        scale_factor = self.settings.scale or compute_scale_factor(color.shape, registered.shape)
        guide = align_guide(color, registered)
        depth, confidence = self.model.upsample(guide, registered, scale_factor)
        if self.settings.fill_reach > FILL_RADIUS:
            depth, confidence = _fill_holes(depth, confidence, color, registered)
        if inputs.previous_depth is not None:
            temporal_filter = TemporalFilter(self.geometry.roi_camera, self.is_camera_moving)
            history = inputs.previous_depth, inputs.previous_confidence, inputs.pixel_classes, inputs.camera_motion
            depth, confidence = temporal_filter(depth, confidence, registered, *history)
        if self.settings.fill_reach != FILL_RADIUS:  # After the temporal filter, which bridges dropouts
            measured = _find_measured_pixels(registered, registered.shape).float()
            in_radius = resize_nearest(max_filter(measured, self.settings.fill_reach), depth.shape)
            depth, confidence = _invalidate_pixels(depth, confidence, in_radius == 0)
        if inputs.too_near is not None:  # Filling must not replace a too-near object with the background.
            is_filled = ~_find_measured_pixels(registered, depth.shape)
            depth, confidence = _invalidate_pixels(depth, confidence, (inputs.too_near > 0) & is_filled)
        return depth, confidence

    def _derive_outputs(
        self, depth: Tensor, confidence: Tensor, color: Tensor, registered: Tensor
    ) -> dict[Output, Tensor]:
        """Apply the user's limits to the ROI's depth, and convert it to the requested full-size outputs."""
        settings = self.settings
        pad = self.geometry.pad_to_full_size
        if settings.min_confidence or settings.min_depth or settings.max_depth:
            is_outside = (depth < settings.min_depth) | (depth > (settings.max_depth or math.inf))
            is_rejected = is_outside | (confidence < settings.min_confidence)
            depth, confidence = _invalidate_pixels(depth, confidence, is_rejected)
        full_depth = pad(depth, math.nan)
        outputs = {Output.DEPTH: full_depth}
        if Output.DEPTH_MM & self.outputs:  # The bits of uint16, which older torch lacks
            outputs[Output.DEPTH_MM] = round_to_millimeters(full_depth).int().short()
        if Output.CONFIDENCE & self.outputs:
            outputs[Output.CONFIDENCE] = pad(confidence, 0)
        if Output.CONFIDENCE_UINT8 & self.outputs:
            outputs[Output.CONFIDENCE_UINT8] = pad((confidence * 255).round_().byte(), 0)
        if Output.MASK & self.outputs:
            is_measured = _find_measured_pixels(registered, depth.shape).byte()
            mask = is_measured.mul_(MaskValue.MEASURED - MaskValue.FILLED).add_(MaskValue.FILLED.value)
            outputs[Output.MASK] = pad(mask.mul_(depth > 0), MaskValue.INVALID.value)
        if Output.CLOUD & self.outputs:
            outputs[Output.CLOUD] = self.geometry.project(full_depth, color)
        return outputs


def _fill_holes(depth: Tensor, confidence: Tensor, color: Tensor, registered: Tensor) -> tuple[Tensor, Tensor]:
    """Run `fill_enclosed_holes` on the host."""
    scale_factor = depth.shape[1] / registered.shape[1]
    filled = torch.from_numpy(fill_enclosed_holes(depth.cpu().numpy(), color.cpu().numpy(), scale_factor))
    filled = filled.to(depth.device)
    return filled, confidence.masked_fill(depth.isnan() & ~filled.isnan(), FILLED_CONFIDENCE)


def _find_measured_pixels(registered: Tensor, shape: torch.Size) -> Tensor:
    return resize_nearest((registered > 0) & (registered < math.inf), shape)


def _invalidate_pixels(depth: Tensor, confidence: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    return depth.masked_fill(mask, math.nan), confidence.masked_fill(mask, 0)
