"""The pipeline of one camera: it checks a frame, tracks the stream's state, and runs `FrameProcessor` on the device."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import cv2
import numpy as np
import torch
from torch import Tensor

from hcgnet_ros.calibration.diagnosis import diagnose_empty_output
from hcgnet_ros.calibration.tracker import AlignmentResult, AlignmentTracker
from hcgnet_ros.filters.temporal import classify_pixels, compute_grid_stride
from hcgnet_ros.geometry.camera import Rig, convert_to_z_depth
from hcgnet_ros.geometry.point_cloud import remove_invalid_points
from hcgnet_ros.geometry.rectification import ColorImage
from hcgnet_ros.geometry.registration import compute_too_near_mask
from hcgnet_ros.io.visualization import render_preview
from hcgnet_ros.models.realtime.inputs import FILL_RADIUS
from hcgnet_ros.models.weights import check_scale
from hcgnet_ros.parameters.declarations import Settings
from hcgnet_ros.pipeline.cuda_graph import GraphedFunction
from hcgnet_ros.pipeline.frame_geometry import FrameGeometry, GeometryCache, create_registered_rig
from hcgnet_ros.pipeline.outputs import NETWORK_OUTPUTS, FrameOutputs, Output
from hcgnet_ros.pipeline.processor import FrameProcessor, FrameResult, FrameTensors
from hcgnet_ros.pipeline.upsampling import UpsamplingModel
from hcgnet_ros.pipeline.validation import is_block_replicated, validate_images
from hcgnet_ros.utils.devices import to_device, to_host
from hcgnet_ros.utils.errors import WarnOnce
from hcgnet_ros.utils.resize import resize_image
from hcgnet_ros.utils.types import Array, DepthImage, RgbImage
from hcgnet_ros.utils.units import count_uint16_overflows

MODEL_PARAMETERS = {"weights", "device"}  # Changing one of these loads the weights again.
_PREVIEW_INPUTS = Output.COLOR | Output.REGISTERED_DEPTH | Output.DEPTH
_MAX_GRAPH_COUNT = 8
_REPLICATION_CHECK_PERIOD = 300  # Frames
# The output counts as empty if this much of the input is valid, and less than this fraction of that reaches the output.
_MIN_VALID_INPUT = 0.05
_MIN_OUTPUT_FRACTION = 0.02


class PipelineStatus(NamedTuple):
    """The diagnostics of the last frame. NaN is unknown."""

    alignment_px: float = math.nan
    alignment_corrected: bool = False
    valid_percent: float = math.nan
    warning: str = ""


class Pipeline:
    """Turns the color and depth images of one camera, in order, into `FrameOutputs`."""

    def __init__(
        self, settings: Settings, model: UpsamplingModel | None = None, cache: GeometryCache | None = None
    ) -> None:
        """Without a `model`, load the one that `settings` names."""
        self.settings = settings
        self.model = model or UpsamplingModel.load(settings.weights, settings.device)
        if settings.scale:
            check_scale(settings.scale, self.model.weights)
        self._cache = cache or GeometryCache()
        self._graphs: dict[tuple[FrameProcessor, tuple[torch.Size | None, ...]], GraphedFunction] = {}
        self._warn_once = WarnOnce()
        self.reset()

    def reset(self) -> None:
        """Discard the state of the stream."""
        self._tracker: AlignmentTracker | None = None
        self._history: tuple[Tensor, Tensor] | None = None
        self._frame_count = 0
        self.status = PipelineStatus()

    def reconfigure(
        self, values: Mapping[str, Any], load: Callable[[str, str], UpsamplingModel] = UpsamplingModel.load
    ) -> "Pipeline":
        """Return a new pipeline with these parameter values. `load` takes the weights and the device."""
        settings = self.settings.replace_values(values)
        model = load(settings.weights, settings.device) if values.keys() & MODEL_PARAMETERS else self.model
        return Pipeline(settings, model, self._cache)

    def get_geometry(self, rig: Rig, full_view: bool = False) -> FrameGeometry:
        """Return the cached sizes and maps for `rig`."""
        return self._cache.get_geometry(rig, self.settings, self.model, full_view)

    @torch.inference_mode()
    def process_frame(
        self,
        color: RgbImage | ColorImage,
        depth: DepthImage,
        rig: Rig | None,
        outputs: Output,
        stamp_ns: int | None = None,
    ) -> FrameOutputs:
        """Process one pair of images.

        Args:
            color: uint8 RGB (H, W, 3), or an image in the camera's channel order.
            depth: (h, w) in meters. NaN, 0 and infinity are invalid, and minus infinity is too near.
            rig: The calibration. None means that both images show the same view, and skips the alignment monitor.
            outputs: What to compute.
            stamp_ns: The time of the frame. None means that it is not part of a stream.

        Raises:
            InputError: An image has the wrong type, size or unit.
        """
        image, depth = validate_images(color, depth, rig, bool(self.settings.depth_unit))
        alignment = AlignmentResult()
        if rig is None:
            rig = create_registered_rig(image.shape, depth.shape)
        elif outputs & ~Output.COLOR:
            self._check_replication(depth)
            depth = convert_to_z_depth(depth, rig.depth, self.settings.depth_measures)
            alignment = self._track_alignment(image, depth, rig, stamp_ns)

        geometry = self.get_geometry(rig, full_view=bool(outputs & Output.REGISTERED_DEPTH))
        inputs = self._upload_inputs(image, depth, rig, geometry, alignment)
        is_moving = inputs.previous_depth is not None and bool(alignment.motion and not alignment.motion.is_stationary)
        device_outputs = outputs | _PREVIEW_INPUTS if outputs & Output.PREVIEW else outputs
        processor = FrameProcessor(geometry, self.model, self.settings, device_outputs, image.order, is_moving)
        result = self._run_processor(processor, inputs)

        if result.history and self.settings.temporal and stamp_ns is not None:
            self._history = result.history[0].clone(), result.history[1].clone()  # The caller may write to its arrays.
        if result.depth_thumbnail is not None:
            self._update_status(to_host([result.depth_thumbnail])[0], depth, rig, geometry, alignment, outputs)
        else:
            self.status = PipelineStatus(warning=alignment.warning)
        return self._download_outputs(result, geometry, outputs)

    def _check_replication(self, depth: DepthImage) -> None:
        if self._frame_count % _REPLICATION_CHECK_PERIOD == 0 and is_block_replicated(depth):
            self._warn_once(
                "The depth image is already enlarged: it consists of blocks of equal pixels, which leave steps in the "
                "output. Set depth_topic to the driver's native depth, such as depth/image_rect_raw or depth/image_raw"
            )
        self._frame_count += 1

    def _track_alignment(self, color: ColorImage, depth: DepthImage, rig: Rig, stamp_ns: int | None) -> AlignmentResult:
        if not self._tracker or not self._tracker.accepts_frame(rig, stamp_ns):
            self._tracker = AlignmentTracker(rig, self.settings.align)
            self._history = None
        return self._tracker.process_frame(color, depth, stamp_ns)

    def _upload_inputs(
        self, color: ColorImage, depth: DepthImage, rig: Rig, geometry: FrameGeometry, alignment: AlignmentResult
    ) -> FrameTensors:
        """Copy the frame to the device. This consumes the history, so a frame that fails leaves none."""

        def upload(array: Array) -> Tensor:
            return to_device(array, self.model.device)

        inputs = FrameTensors(upload(color.pixels), upload(depth))
        if alignment.correction is not None:
            inputs = inputs._replace(rotation=upload(cv2.Rodrigues(alignment.correction)[0].astype(np.float32)))
        if (too_near := compute_too_near_mask(depth, rig, geometry.camera)) is not None:
            inputs = inputs._replace(too_near=upload(too_near[geometry.roi.slices]))

        history, self._history = self._history, None
        motion = alignment.motion
        if not history or history[0].shape != geometry.roi_camera.shape:
            return inputs
        if motion is None or motion.transform is None or alignment.thumbnail is None:
            return inputs
        classes = classify_pixels(alignment.thumbnail, motion.changed)
        classes = resize_image(classes, geometry.camera.shape, cv2.INTER_NEAREST)[geometry.roi.slices]
        stride = compute_grid_stride(classes.shape)
        return inputs._replace(
            previous_depth=history[0],
            previous_confidence=history[1],
            pixel_classes=upload(classes[::stride, ::stride]),
            camera_motion=upload(motion.transform.matrix.astype(np.float32)),
        )

    def _run_processor(self, processor: FrameProcessor, inputs: FrameTensors) -> FrameResult:
        """Run `processor`: on a GPU as a CUDA graph, of which the most recent ones for this geometry are kept."""
        can_capture = self.model.device.type == "cuda" and self.settings.fill_reach <= FILL_RADIUS
        if not can_capture or self.model.compile == "off" or not processor.outputs & NETWORK_OUTPUTS:
            return processor(inputs)
        key = processor, tuple(None if tensor is None else tensor.shape for tensor in inputs)
        if key not in self._graphs:
            recent = list(self._graphs.items())[1 - _MAX_GRAPH_COUNT :]
            self._graphs = {other: graph for other, graph in recent if other[0].geometry == processor.geometry}
            self._graphs[key] = GraphedFunction(processor, wait=self.model.compile == "wait")
        return self._graphs[key](inputs)

    def _update_status(
        self,
        thumbnail: DepthImage,
        depth: DepthImage,
        rig: Rig,
        geometry: FrameGeometry,
        alignment: AlignmentResult,
        outputs: Output,
    ) -> None:
        """Set `status`, given a `thumbnail` of the output depth and the input `depth`."""
        if outputs & Output.DEPTH_MM and count_uint16_overflows(thumbnail):
            self._warn_once("Depth beyond 65.5 m becomes holes in 16UC1; depth_encoding 32FC1 would hold it")
        valid_output = float(np.isfinite(thumbnail).mean())
        valid_input = float(np.mean((depth[::8, ::8] > 0) & (depth[::8, ::8] < math.inf)))
        warning = alignment.warning
        if valid_input > _MIN_VALID_INPUT and valid_output < _MIN_OUTPUT_FRACTION * valid_input:
            limits = [name for name in ("min_depth", "max_depth", "min_confidence") if getattr(self.settings, name)]
            if hint := diagnose_empty_output(depth, rig) or (limits and f"{' or '.join(limits)} may remove it"):
                warning = f"valid depth gives almost no output: {hint}"
        offset_px = alignment.offset * geometry.camera.width
        self.status = PipelineStatus(offset_px, alignment.correction is not None, 100 * valid_output, warning)

    def _download_outputs(self, result: FrameResult, geometry: FrameGeometry, outputs: Output) -> FrameOutputs:
        arrays = dict(zip(result.outputs, to_host(list(result.outputs.values()))))
        if outputs & Output.CLOUD:
            cloud = arrays[Output.CLOUD].view(np.float32)
            arrays[Output.CLOUD] = cloud if self.settings.cloud_organized else remove_invalid_points(cloud)
        if outputs & Output.DEPTH_MM:
            arrays[Output.DEPTH_MM] = arrays[Output.DEPTH_MM].view(np.uint16)
        if outputs & Output.PREVIEW:
            images = arrays[Output.COLOR], arrays[Output.REGISTERED_DEPTH], arrays[Output.DEPTH]
            arrays[Output.PREVIEW] = render_preview(*images, geometry.roi.slices, geometry.camera)
        return FrameOutputs(geometry.camera, {key: array for key, array in arrays.items() if key & outputs})
