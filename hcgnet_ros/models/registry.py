"""The registry of architectures. A descriptor runs, stores and exports a network, so callers need not know its type."""

# Overridden methods inherit their docstrings.
# ruff: noqa: D102

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import asdict, fields
from functools import partial
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from hcgnet_ros.models.paper.published import PublishedArchitecture, PublishedHCGNet, run_in_tiles
from hcgnet_ros.models.paper.residual import ResidualArchitecture, ResidualHCGNet
from hcgnet_ros.models.paper.sensor_adapter import fill_holes, upsample_sensor_depth
from hcgnet_ros.models.realtime.inference import FilteredNetwork
from hcgnet_ros.models.realtime.network import RealtimeArchitecture, RealtimeHCGNet
from hcgnet_ros.utils.errors import InputError

Network = RealtimeHCGNet | PublishedHCGNet | ResidualHCGNet


class ExportSpec(NamedTuple):
    """A module to export to ONNX, with its example color and depth, and the names of its outputs."""

    module: nn.Module
    inputs: tuple[Tensor, Tensor]
    output_names: list[str]


class Descriptor(ABC):
    """The interface to a network of any architecture."""

    name: ClassVar[str]
    network_class: ClassVar[Any]
    architecture_class: ClassVar[Any]
    stored_precision: ClassVar[torch.dtype] = torch.float16

    def __init__(self, network: Any) -> None:
        self.network = network

    @property
    def description(self) -> dict[str, Any]:
        """The architecture's name and fields, as weights files store them and `build_network` takes them."""
        return {"network": self.name, **asdict(self.network.architecture)}

    @property
    def fixed_scale(self) -> int | None:
        """The only scale factor that the network supports, or None if it supports any."""
        return None

    def select_scale_factor(self, requested: float, native: float) -> float:
        """Return the scale factor to resample the input depth to, or 0 to keep its `native` one."""
        return requested

    def move_to_device(self, device: torch.device, precision: torch.dtype) -> torch.dtype:
        """Prepare the network in place for inference in the requested `precision`. Returns the type of its weights."""
        self.network.eval().requires_grad_(False).to(device, precision, memory_format=torch.channels_last)
        return precision

    @abstractmethod
    def upsample(self, color: Tensor, depth: Tensor) -> tuple[Tensor, Tensor]:
        """Upsample `depth` to the size of `color`.

        Args:
            color: uint8 RGB (batch, H, W, 3).
            depth: (batch, h, w) in meters, of the same view. Zero, NaN and infinity are invalid.

        Returns:
            Depth with NaN for invalid, and confidence from 0 to 1, each (batch, H, W).
        """

    @abstractmethod
    def create_module(self) -> nn.Module:
        """Return the module that `load_network` documents."""

    @abstractmethod
    def create_export_spec(self, color: Tensor, depth: Tensor) -> ExportSpec:
        """Return what to export for inputs like those of `upsample`."""


class _ChannelsFirstNetwork(nn.Module):
    """Adapts a module with the interface of `Descriptor.upsample` to the interface of `load_network`."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    @torch.no_grad()
    def forward(self, color: Tensor, depth: Tensor) -> Tensor:
        color = (color * 255).round().clamp(0, 255).permute(0, 2, 3, 1)
        return self.network(color, depth[:, 0])[0][:, None]


class RealtimeDescriptor(Descriptor):
    """The network for real cameras, at any scale factor, with the relief filter."""

    name = "realtime"
    network_class = RealtimeHCGNet
    architecture_class = RealtimeArchitecture
    stored_precision = torch.float32

    def __init__(self, network: RealtimeHCGNet) -> None:
        super().__init__(network)
        self.filtered_network = FilteredNetwork(network)

    def upsample(self, color: Tensor, depth: Tensor) -> tuple[Tensor, Tensor]:
        return self.filtered_network(color, depth)

    def create_module(self) -> nn.Module:
        return _ChannelsFirstNetwork(self.filtered_network).eval()

    def create_export_spec(self, color: Tensor, depth: Tensor) -> ExportSpec:
        # TensorRT accepts a uint8 input only if it is cast immediately.
        return ExportSpec(self.filtered_network.eval(), (color.float(), depth), ["upsampled", "confidence"])


class FixedScaleDescriptor(Descriptor):
    """A network for the paper's task: dense depth from 0 to 1, at one scale factor. It fills no holes."""

    @property
    def fixed_scale(self) -> int:
        return int(self.network.architecture.scale)

    def select_scale_factor(self, requested: float, native: float) -> float:
        # Coarser depth keeps its size, because resampling it would hide its flying pixels.
        return self.fixed_scale if self.fixed_scale > native else 0

    def run_network(self, color: Tensor, depth: Tensor) -> Tensor:
        """Upsample dense `depth`, (batch, 1, h, w), to the size of RGB `color`, (batch, 3, H, W). All are 0 to 1."""
        return self.network(color, depth)

    def upsample(self, color: Tensor, depth: Tensor) -> tuple[Tensor, Tensor]:
        return upsample_sensor_depth(self.run_network, self.fixed_scale, color, depth)

    def create_module(self) -> nn.Module:
        self.network.register_forward_pre_hook(partial(_check_input_shapes, self.fixed_scale))
        return self.network

    def create_export_spec(self, color: Tensor, depth: Tensor) -> ExportSpec:
        scale = self.fixed_scale
        if list(color.shape[1:3]) != [scale * size for size in depth.shape[1:]]:
            raise InputError(f"these weights need a size of exactly {scale} times the depth's; give --scale {scale}")
        dense = fill_holes(depth)[:, None]
        return ExportSpec(self.network, (color.permute(0, 3, 1, 2) / 255, dense / dense.max()), ["upsampled"])


def _check_input_shapes(scale: int, _: nn.Module, inputs: tuple[Tensor, ...]) -> None:
    if len(inputs) == 2 and list(inputs[0].shape[2:]) != [scale * size for size in inputs[1].shape[2:]]:
        shapes = " and ".join(str(tuple(tensor.shape)) for tensor in inputs)
        raise InputError(f"at scale {scale} the inputs are (n, 3, {scale}h, {scale}w) and (n, 1, h, w), not {shapes}")


class ResidualDescriptor(FixedScaleDescriptor):
    """The shared trunk with a residual head."""

    name = "residual"
    network_class = ResidualHCGNet
    architecture_class = ResidualArchitecture


class PublishedDescriptor(FixedScaleDescriptor):
    """The paper's network. Its layers see depth itself, for which float16 is precise enough and bfloat16 is not."""

    name = "published"
    stored_precision = torch.float32
    _uses_autocast = False
    network_class = PublishedHCGNet
    architecture_class = PublishedArchitecture

    def move_to_device(self, device: torch.device, precision: torch.dtype) -> torch.dtype:
        self._uses_autocast = device.type == "cuda" and precision == torch.float16
        return super().move_to_device(device, torch.float32)

    def run_network(self, color: Tensor, depth: Tensor) -> Tensor:
        return run_in_tiles(self.network, color, depth).clamp(0, 1).float()

    def upsample(self, color: Tensor, depth: Tensor) -> tuple[Tensor, Tensor]:
        run = self.run_network
        if self._uses_autocast:  # A CUDA graph cannot read the autocast cache.
            run = torch.autocast("cuda", torch.float16, cache_enabled=False)(run)
        return upsample_sensor_depth(run, self.fixed_scale, color, depth)


_DESCRIPTOR_CLASSES: dict[str, type[Descriptor]] = {
    descriptor_class.name: descriptor_class
    for descriptor_class in (RealtimeDescriptor, ResidualDescriptor, PublishedDescriptor)
}


def create_descriptor(network: Network) -> Descriptor:
    """Return the descriptor of `network`'s architecture."""
    [descriptor_class] = (cls for cls in _DESCRIPTOR_CLASSES.values() if type(network) is cls.network_class)
    return descriptor_class(network)


def upgrade_v1_description(description: Mapping[str, Any]) -> dict[str, Any]:
    """Convert a description from release 0.1 or 0.2, whose `realtime` network had no planes."""
    if description["network"] != RealtimeDescriptor.name:
        return dict(description)
    dilations = description.get("dilations", RealtimeArchitecture.dilations)
    return {**description, "planes": False, "first_dilations": dilations}


def build_network(description: Mapping[str, Any]) -> Network:
    """Create an untrained network from its name, under the key `network`, and any of its architecture's fields.

    Raises:
        InputError: If the name or a field is unknown, or a value has the wrong type or range.
    """
    values = {key: tuple(value) if isinstance(value, list) else value for key, value in description.items()}
    name = values.pop("network")
    if name not in _DESCRIPTOR_CLASSES:
        raise InputError(f"network '{name}' is unknown; expected one of {', '.join(_DESCRIPTOR_CLASSES)}")
    network_class = _DESCRIPTOR_CLASSES[name].network_class
    architecture_class = _DESCRIPTOR_CLASSES[name].architecture_class
    field_types = {field.name: type(field.default) for field in fields(architecture_class)}
    for key, value in values.items():
        if key not in field_types:
            raise InputError(f"the {name} network has no '{key}'; it has {', '.join(field_types)}")
        if type(value) is not field_types[key]:
            expected, actual = (cls.__name__.replace("tuple", "list") for cls in (field_types[key], type(value)))
            raise InputError(f"architecture field '{key}' must be of type {expected}, got {actual} {str(value)[:80]}")
    network: Network = network_class(architecture_class(**values))
    return network
