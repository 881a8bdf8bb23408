"""The Python API: `Upsampler` for registered images, and `DepthPipeline` for a camera's native images."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from hcgnet_ros.geometry.camera import Transform
from hcgnet_ros.io.calibration import read_rig
from hcgnet_ros.parameters.declarations import Settings
from hcgnet_ros.pipeline.outputs import FrameOutputs, Output
from hcgnet_ros.pipeline.pipeline import Pipeline
from hcgnet_ros.pipeline.upsampling import UpsamplingModel
from hcgnet_ros.utils.memory import configure_malloc
from hcgnet_ros.utils.types import Array, DepthImage, RgbImage
from hcgnet_ros.utils.units import convert_to_meters

log = logging.getLogger(__name__)


class Upsampler:
    """Upsamples depth that is already registered to the color image. Frames are independent of each other.

    Args:
        weights: A shipped name or a file.
        scale: Output pixels across one depth pixel; 0 takes it from the sizes of the images.
        device: `auto`, `cpu`, `cuda` or `cuda:N`.
        min_confidence: Less confident output becomes invalid. From 0 to 1.
        fill_reach: How many depth pixels the output may extend into a hole.
        compile: `auto`, `wait` or `off`; see docs/speed.md.
        precision: That of the network's trunk. The default is the device's fastest.
    """

    def __init__(
        self,
        weights: str | Path = "sensor",
        scale: float = 0,
        device: str = "auto",
        min_confidence: float = 0,
        *,
        fill_reach: int = Settings.fill_reach,
        compile: str | None = None,
        precision: torch.dtype | None = None,
    ) -> None:
        settings = Settings(
            scale=float(scale), min_confidence=float(min_confidence), fill_reach=fill_reach, max_width=0
        )
        self._pipeline = Pipeline(settings, UpsamplingModel.load(weights, str(device), compile, precision))
        self.device = self._pipeline.model.device
        self.precision = self._pipeline.model.precision
        if self.device.type == "cpu":
            configure_malloc()

    def __call__(self, color: RgbImage, depth: DepthImage) -> DepthImage:
        """Return float32 depth (H, W) in meters, with NaN for invalid.

        `color` is uint8 RGB (H, W, 3). `depth` is (h, w) in float meters, where NaN, 0 and infinity are invalid.
        """
        return self._pipeline.process_frame(color, depth, None, Output.DEPTH).depth

    def with_confidence(self, color: RgbImage, depth: DepthImage) -> tuple[DepthImage, Array]:
        """Also return each pixel's probability of being within 2 % of the true depth, which is 0 in holes."""
        frame = self._pipeline.process_frame(color, depth, None, Output.DEPTH | Output.CONFIDENCE)
        return frame.depth, frame.confidence


class DepthPipeline:
    """The node's whole pipeline for one camera, without ROS.

    Args:
        calibration_directory: Holds color.yaml and, for unregistered depth, depth.yaml and depth_to_color.yaml.
        **parameters: Parameters of the node, such as `max_depth=4.0`.
    """

    def __init__(self, calibration_directory: str | Path, **parameters: Any) -> None:
        settings = Settings().replace_values(parameters)
        self._rig = read_rig(Path(calibration_directory).expanduser())
        if settings.depth_to_color:
            transform = Transform.from_quaternion(settings.depth_to_color[:3], settings.depth_to_color[3:])
            self._rig = replace(self._rig, depth_to_color=transform)
        self._pipeline = Pipeline(settings)
        if self._pipeline.model.device.type == "cpu":
            configure_malloc()

    def __call__(self, color: RgbImage, depth: Array, stamp_ns: int | None = None) -> FrameOutputs:
        """Return the rectified `color`, `depth`, `confidence`, `mask` and `cloud`, and their `camera`.

        Args:
            color: uint8 RGB (H, W, 3).
            depth: The depth camera's own image, in uint16 millimeters or float meters, or in `depth_unit`.
            stamp_ns: The frame's time. Rising stamps enable the temporal filter and the rotation correction.
        """
        depth = np.asarray(depth)
        if depth.dtype.kind in "uif" and depth.itemsize > 1:
            depth = convert_to_meters(depth, self._pipeline.settings.depth_unit)
        rig = self._rig
        if np.ndim(color) == 3 and depth.ndim == 2:
            rig = replace(
                rig, color=rig.color.rescale_to_image(np.shape(color)), depth=rig.depth.rescale_to_image(depth.shape)
            )
        previous_warning = self._pipeline.status.warning
        outputs = Output.COLOR | Output.DEPTH | Output.CONFIDENCE | Output.MASK | Output.CLOUD
        frame = self._pipeline.process_frame(color, depth, rig, outputs, stamp_ns)
        if self._pipeline.status.warning and not previous_warning:
            log.warning("%s", self._pipeline.status.warning)
        return frame
