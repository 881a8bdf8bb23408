"""The image sizes and the lookup maps that follow from a calibration."""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from hcgnet_ros.calibration.time_offset import MAX_CORRECTION_DEG
from hcgnet_ros.compilation.background import BackgroundCompiledModule
from hcgnet_ros.geometry.camera import Camera, Rig, Transform
from hcgnet_ros.geometry.point_cloud import CloudProjection, compute_default_cloud_stride
from hcgnet_ros.geometry.rectification import Rectification
from hcgnet_ros.geometry.registration import Registration, SurfaceRegistration, compute_visible_bounds
from hcgnet_ros.models.weights import select_weights
from hcgnet_ros.parameters.declarations import SCALE_RANGE, Settings
from hcgnet_ros.pipeline.upsampling import UpsamplingModel
from hcgnet_ros.pipeline.validation import check_agreement, create_test_images
from hcgnet_ros.utils.errors import InputError

log = logging.getLogger(__name__)
Shape = tuple[int, int]  # Rows and columns
T = TypeVar("T")
_ASPECT_TOLERANCE = 0.05
_ROI_ALIGNMENT_PX = 24  # Whole cells of the network at strides 1, 2 and 3


class Roi(NamedTuple):
    """A rectangle of pixels."""

    left: int
    top: int
    width: int
    height: int

    @property
    def slices(self) -> tuple[slice, slice]:
        """The index that selects the rectangle from an image."""
        return slice(self.top, self.top + self.height), slice(self.left, self.left + self.width)


class FrameGeometry(NamedTuple):
    """The cameras of a frame's steps, and the steps that depend on them alone."""

    camera: Camera  # Of the output
    roi: Roi  # The part of the output that the depth camera can see. Depth is only processed there.
    roi_camera: Camera
    registered_camera: Camera  # The ROI at the resolution of the network's input depth
    rectify: Rectification
    register: Callable[[Tensor], Tensor]
    project: CloudProjection

    def pad_to_full_size(self, image: Tensor, fill_value: float) -> Tensor:
        """Pad an image of the ROI to the size of the output."""
        left, top, width, height = self.roi
        margins = left, self.camera.width - left - width, top, self.camera.height - top - height
        return F.pad(image, margins, value=fill_value) if any(margins) else image


class GeometryCache:
    """Builds a `FrameGeometry`, and rebuilds each of its parts only when that part's arguments change."""

    def __init__(self) -> None:
        self._entries: dict[Callable[..., Any], tuple[tuple[Any, ...], Any]] = {}

    def get_geometry(self, rig: Rig, settings: Settings, model: UpsamplingModel, full_view: bool) -> FrameGeometry:
        """Return the geometry of `rig`. With `full_view`, the ROI is the whole output."""
        camera = rig.color.remove_distortion().limit_width(settings.max_width or rig.color.width)
        roi = Roi(0, 0, camera.width, camera.height) if full_view else self._get_part(_find_roi, rig, camera)
        roi_camera = camera.crop(*roi)
        native_shape = replace(rig, color=roi_camera).compute_native_grid_shape()
        sizes = roi_camera.shape, native_shape, rig.depth.shape
        rows, columns = self._get_part(_choose_registered_shape, *sizes, settings.scale, model)
        registered_camera = roi_camera.resize(columns, rows)
        scale_factor = compute_scale_factor(roi_camera.shape, (rows, columns))
        default_stride = compute_default_cloud_stride(camera, scale_factor, model.device.type == "cuda")
        return FrameGeometry(
            camera,
            roi,
            roi_camera,
            registered_camera,
            self._get_part(Rectification, rig.color, camera, model.device),
            self._get_part(
                _create_registration, rig.depth, registered_camera, rig.depth_to_color, model.device, model.compile
            ),
            self._get_part(CloudProjection, camera, settings.cloud_stride or default_stride),
        )

    def _get_part(self, build: Callable[..., T], *arguments: Any) -> T:
        if build not in self._entries or self._entries[build][0] != arguments:
            self._entries[build] = arguments, build(*arguments)
        result: T = self._entries[build][1]
        return result


def _create_registration(
    source: Camera, target: Camera, transform: Transform, device: torch.device, compile_mode: str
) -> Callable[[Tensor], Tensor]:
    """Return a `Registration`, most of which is compiled on a CPU."""
    registration = Registration(source, target, transform, device)
    if registration.is_identity or device.type != "cpu" or compile_mode == "off":
        return registration
    register_surfaces = BackgroundCompiledModule(
        "Registration",
        SurfaceRegistration(registration),
        create_test_inputs=lambda depth: [create_test_images((1, 1, 3), depth.shape)[1]],
        check_outputs=lambda actual, expected: check_agreement(actual[0], expected[0]),
        wait=compile_mode == "wait",
    )
    return lambda depth: registration.restore_thin_objects(*register_surfaces(depth))


def _find_roi(rig: Rig, camera: Camera) -> Roi:
    left, top, right, bottom = compute_visible_bounds(rig.depth, camera, rig.depth_to_color)
    margin = camera.fx * math.radians(MAX_CORRECTION_DEG)  # The rotation correction may move depth this far.

    def align_span(start: float, end: float, size: int) -> tuple[int, int]:
        start = max(start - margin, 0)
        end = min(end + margin, size)
        length = min(size, _ROI_ALIGNMENT_PX * max(1, math.ceil((end - start) / _ROI_ALIGNMENT_PX)))
        return min(int(start), size - length), length

    left, width = align_span(left, right, camera.width)
    top, height = align_span(top, bottom, camera.height)
    return Roi(left, top, width, height)


def compute_scale_factor(output_shape: Sequence[float], depth_shape: Sequence[float]) -> float:
    """Return the number of output pixels across one depth pixel, for two images of the same view."""
    return math.sqrt(output_shape[0] * output_shape[1] / (depth_shape[0] * depth_shape[1]))


def _choose_registered_shape(
    output_shape: Shape, native_shape: tuple[float, float], sensor_shape: Shape, scale: float, model: UpsamplingModel
) -> Shape:
    """Return the size to which depth is registered, and log the resulting scale factor.

    Args:
        output_shape: The size of the ROI.
        native_shape: How many of the depth camera's pixels would span the ROI.
        sensor_shape: The size of the depth camera's images.
        scale: The `scale` parameter; 0 keeps the native resolution.
        model: Its weights may accept only one scale factor.
    """
    native_scale = compute_scale_factor(output_shape, native_shape)
    descriptor = model.weights[select_weights(scale or native_scale, model.weights)].descriptor
    fixed_scale = descriptor.select_scale_factor(scale, native_scale)
    shape = native_shape
    if fixed_scale or native_scale < 0.99 * SCALE_RANGE[0]:
        shape = (output_shape[0] / (fixed_scale or SCALE_RANGE[0]), output_shape[1] / (fixed_scale or SCALE_RANGE[0]))
    if all(abs(native - size) < 1 for native, size in zip(native_shape, shape)):  # They differ only by rounding.
        shape = native_shape
    rows, columns = (max(1, round(size)) for size in shape)

    actual_scale = compute_scale_factor(output_shape, (rows, columns))
    path = select_weights(scale or actual_scale, model.weights)
    log.info("Upsampling %dx%d depth by a factor of %.2f, with %s", *sensor_shape[::-1], actual_scale, path)
    if shape != native_shape and actual_scale > native_scale:
        subject = f"scale {fixed_scale:g}" if fixed_scale else "The small output size"
        visible_count = math.prod(map(min, native_shape, sensor_shape))
        discarded_count = visible_count * (1 - (native_scale / actual_scale) ** 2)
        log.warning("%s discards %.0f of the %.0f depth pixels in view", subject, discarded_count, visible_count)
    min_scale, max_scale = model.weights[path].scales
    if not 0.95 * min_scale <= actual_scale <= 1.05 * max_scale:
        log.warning("These weights were trained for scales %g to %g, not %.2f", min_scale, max_scale, actual_scale)
    return rows, columns


def create_registered_rig(color_shape: Sequence[int], depth_shape: Sequence[int], focal: float | None = None) -> Rig:
    """Return a rig for two images of the same view. Only a cloud depends on `focal`, the color's focal length.

    Raises:
        InputError: The aspect ratios differ, so that stretching one image onto the other would move every surface.
    """
    height, width = color_shape[:2]
    rows, columns = depth_shape[:2]
    expected_rows = columns * height / width
    if abs(rows - expected_rows) > max(1 + height / width, _ASPECT_TOLERANCE * expected_rows):
        raise InputError(
            f"color is {width}x{height} and depth is {columns}x{rows}, so they do not show the same view. "
            "Unregistered depth needs its calibration"
        )
    camera = Camera.from_focal_length(width, height, focal or width)
    return Rig(camera, camera.resize(columns, rows))
