"""The type, default, range and description of every node parameter."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any

from hcgnet_ros.utils.errors import InputError

SCALE_RANGE = (0.9, 16.0)
_METERS_PER_UNIT = {"mm": 0.001, "cm": 0.01, "m": 1.0}
_TYPE_NAMES = {float: "a number", int: "an integer", bool: "true or false", str: "a string", tuple: "a list of numbers"}


@dataclass(frozen=True)
class Parameter:
    """The declaration of one parameter. Its type is that of its default."""

    default: Any
    description: str
    limits: tuple[float, float] | None = None  # Inclusive
    choices: tuple[str, ...] = ()
    read_only: bool = False  # Cannot change while the node runs

    def validate_value(self, name: str, value: Any) -> Any:
        """Return `value` in the declared type, or raise InputError. 4 and 4.0 are interchangeable."""
        value_type = type(self.default)
        if value_type is tuple and _is_number_list(value):
            return tuple(map(float, value))
        if value_type in (int, float) and _is_number(value) and value_type(value) == value:
            value = value_type(value)
        elif value_type not in (bool, str) or type(value) is not value_type:
            raise InputError(f"{name} must be {_TYPE_NAMES[value_type]}, not {value!r}")
        if self.limits and not self.limits[0] <= value <= self.limits[1]:
            raise InputError(f"{name} must be from {self.limits[0]:g} to {self.limits[1]:g}, not {value:g}")
        if self.choices and value not in self.choices:
            raise InputError(f"{name} must be {' or '.join(self.choices)}, not {value!r}")
        return value


def _is_number(value: Any) -> bool:
    return isinstance(value, (int, float)) and not isinstance(value, bool) and math.isfinite(value)


def _is_number_list(value: Any) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str) and all(map(_is_number, value))


def _declare(default: Any, description: str, **constraints: Any) -> Any:
    return field(default=default, metadata={"parameter": Parameter(default, description, **constraints)})


@dataclass(frozen=True)
class Settings:
    """Validated values of all parameters. Field names are also ROS parameters, launch arguments and flags."""

    scale: float = _declare(
        0.0,
        "Output pixels per depth pixel along each axis, at least 0.9. 0 uses the ratio of the focal lengths.",
        limits=(0, SCALE_RANGE[1]),
    )
    weights: str = _declare(
        "sensor",
        "The name of bundled weights, a file from `hcgnet train`, or a `.pth` checkpoint of the paper's authors.",
    )
    device: str = _declare("auto", "`cpu`, `cuda` or `cuda:N`. `auto` uses CUDA if it is available.")
    min_depth: float = _declare(0.0, "Nearer output is invalid. Meters.", limits=(0, 1000))
    max_depth: float = _declare(0.0, "Farther output is invalid. Meters; 0 is no limit.", limits=(0, 1000))
    min_confidence: float = _declare(0.0, "Output with a lower confidence is invalid.", limits=(0, 1))
    fill_reach: int = _declare(
        2,
        "Hole filling radius, in depth pixels. Above 2, holes inside one smooth surface are also filled.",
        limits=(0, 64),
    )
    max_width: int = _declare(
        2048, "Wider color images are downscaled to this width. 0 is no limit.", limits=(0, 16384)
    )
    depth_encoding: str = _declare(
        "32FC1", "Output encoding: meters with NaN for invalid, or millimeters with 0.", choices=("32FC1", "16UC1")
    )
    cloud_stride: int = _declare(
        0, "The cloud keeps the nearest pixel of each N x N block. 0 selects N automatically.", limits=(0, 64)
    )
    cloud_organized: bool = _declare(True, "Publish an organized cloud with NaN points. False publishes a dense one.")
    obstacle_voxel: float = _declare(0.05, "Voxel size of `~/obstacles` and `~/clearing`. Meters.", limits=(0.005, 1))
    align: bool = _declare(
        True,
        "Correct the rotation, up to 3 degrees, that a time offset between depth and color causes while the camera "
        "rotates. It does not apply to `~/obstacles` or `~/clearing`.",
    )
    temporal: bool = _declare(True, "Filter the depth with earlier frames, also while the camera moves.")
    depth_unit: float = _declare(
        0.0,
        "Meters per unit of the input depth. 0 is millimeters for integers and meters for floats.",
        limits=(0, 1000),
    )
    depth_measures: str = _declare(
        "z", "Input depth convention: distance along the optical axis, or along each ray.", choices=("z", "ray")
    )
    sync_tolerance: float = _declare(
        0.02, "Maximum difference between the color and depth stamps of a pair. Seconds.", limits=(0, 10)
    )
    time_offset: float = _declare(0.0, "Added to depth stamps before synchronization. Seconds.", limits=(-1e10, 1e10))
    depth_to_color: tuple[float, ...] = _declare(
        (), "Extrinsics `[x, y, z, qx, qy, qz, qw]` from the depth frame into the color frame. Empty uses TF."
    )
    calibration: str = _declare("", "A directory of calibration files, which override CameraInfo and TF.")
    color_transport: str = _declare(
        "raw",
        "Image transport. Any but `raw` subscribes to `color/image/TRANSPORT`.",
        choices=("raw", "compressed", "zstd"),
        read_only=True,
    )
    depth_transport: str = _declare(
        "raw",
        "Image transport. Any but `raw` subscribes to `depth/image/TRANSPORT`.",
        choices=("raw", "compressedDepth", "compressed", "zstd"),
        read_only=True,
    )
    other_color_topic: str = _declare("", "Fallback topic, used while `color/image` has no publisher.", read_only=True)
    other_depth_topic: str = _declare("", "Fallback topic, used while `depth/image` has no publisher.", read_only=True)

    def __post_init__(self) -> None:
        for name, parameter in PARAMETERS.items():
            object.__setattr__(self, name, parameter.validate_value(name, getattr(self, name)))
        if 0 < self.scale < SCALE_RANGE[0]:
            raise InputError(f"scale must be 0 or at least {SCALE_RANGE[0]}, not {self.scale:g}")
        if 0 < self.max_depth <= self.min_depth:
            raise InputError(f"min_depth ({self.min_depth:g}) must be below max_depth ({self.max_depth:g})")
        if self.depth_to_color:
            if len(self.depth_to_color) != 7:
                raise InputError(f"depth_to_color must be [x, y, z, qx, qy, qz, qw], not {list(self.depth_to_color)}")
            length = math.hypot(*self.depth_to_color[3:])
            if abs(length - 1) >= 0.01:
                raise InputError(f"depth_to_color's quaternion has length {length:.3g}, not 1")

    def replace_values(self, values: Mapping[str, Any]) -> "Settings":
        """Return a copy with `values`. Raise InputError for an unknown name or an invalid value."""
        if unknown_names := values.keys() - PARAMETERS.keys():
            raise InputError(f"'{min(unknown_names)}' is not a parameter; they are {', '.join(PARAMETERS)}")
        return replace(self, **values)


PARAMETERS: dict[str, Parameter] = {entry.name: entry.metadata["parameter"] for entry in fields(Settings)}


def parse_parameter(name: str, text: str) -> Any:
    """Parse command-line text by the parameter's declared type, so that a file named `2024` stays a string.

    `depth_unit` also accepts `mm`, `cm`, `m` and fractions such as `1/5000`. Ranges are not checked.
    """
    value_type = type(PARAMETERS[name].default) if name in PARAMETERS else str
    try:
        if value_type is tuple:
            return [float(number) for number in text.strip("[] ").replace(",", " ").split()]
        if value_type is bool:
            return {"true": True, "false": False}[text.lower()]
        if name == "depth_unit":
            numerator, _, denominator = text.partition("/")
            return _METERS_PER_UNIT.get(text) or float(numerator) / float(denominator or 1)
        return text if value_type is str else float(text)
    except (KeyError, ValueError, ZeroDivisionError):
        raise InputError(f"{name} must be {_TYPE_NAMES[value_type]}, not {text!r}") from None
