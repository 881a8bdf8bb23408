"""What can be requested from the pipeline, and what it returns."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Flag, IntEnum, auto

from hcgnet_ros.geometry.camera import Camera
from hcgnet_ros.utils.types import Array, DepthImage, RgbImage


class Output(Flag):
    """The outputs of a frame. Only the requested ones, and what they depend on, are computed."""

    COLOR = auto()
    REGISTERED_DEPTH = auto()
    DEPTH = auto()
    DEPTH_MM = auto()
    CONFIDENCE = auto()
    CONFIDENCE_UINT8 = auto()
    MASK = auto()
    CLOUD = auto()
    PREVIEW = auto()


NETWORK_OUTPUTS = ~(Output.COLOR | Output.REGISTERED_DEPTH)


class MaskValue(IntEnum):
    """The values of `FrameOutputs.mask`."""

    INVALID = 0
    FILLED = 128  # The pixel has a depth, but the depth pixel that it lies in has none.
    MEASURED = 255


@dataclass(frozen=True)
class FrameOutputs:
    """The results of one frame, in the rectified color camera. Reading one that was not requested raises KeyError."""

    camera: Camera
    arrays: Mapping[Output, Array]

    @property
    def color(self) -> RgbImage:
        """Rectified RGB, uint8 (H, W, 3)."""
        return self.arrays[Output.COLOR]

    @property
    def registered_depth(self) -> DepthImage:
        """The network's input: depth in the color camera's view, at the depth camera's resolution."""
        return self.arrays[Output.REGISTERED_DEPTH]

    @property
    def depth(self) -> DepthImage:
        """float32 (H, W) in meters, with NaN for invalid."""
        return self.arrays[Output.DEPTH]

    @property
    def depth_mm(self) -> Array:
        """uint16 (H, W) in millimeters, with 0 for invalid."""
        return self.arrays[Output.DEPTH_MM]

    @property
    def confidence(self) -> Array:
        """float32 (H, W): the probability of being within 2 % of the true depth, and 0 for invalid."""
        return self.arrays[Output.CONFIDENCE]

    @property
    def confidence_uint8(self) -> Array:
        """The confidence from 0 to 255."""
        return self.arrays[Output.CONFIDENCE_UINT8]

    @property
    def mask(self) -> Array:
        """uint8 (H, W) of `MaskValue`."""
        return self.arrays[Output.MASK]

    @property
    def cloud(self) -> Array:
        """float32 (rows, columns, 4): x, y, z in meters, and a color whose bytes are blue, green, red and 255."""
        return self.arrays[Output.CLOUD]

    @property
    def preview(self) -> RgbImage:
        """An RGB image of the color, the input depth and the output depth."""
        return self.arrays[Output.PREVIEW]
