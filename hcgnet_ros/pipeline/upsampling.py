"""A set of weights, loaded on a device."""

import logging
import os
from collections.abc import Mapping, Sequence
from copy import deepcopy
from pathlib import Path

import torch
from torch import Tensor

from hcgnet_ros.compilation.background import BackgroundCompiledModule
from hcgnet_ros.models.realtime.inference import FlatInputNetwork
from hcgnet_ros.models.registry import RealtimeDescriptor
from hcgnet_ros.models.weights import Weights, load_weights, select_weights
from hcgnet_ros.pipeline.validation import check_agreement, create_test_images
from hcgnet_ros.utils.devices import get_fastest_dtype, select_device
from hcgnet_ros.utils.errors import InputError, format_exception

log = logging.getLogger(__name__)
_COMPILE_VARIABLE = "HCGNET_COMPILE"
_COMPILE_MODES = ("auto", "off", "wait")
_CONFIDENCE_TOLERANCE = 0.05
_MAX_DEVICE_MISMATCH = 0.01  # Fraction of the pixels. The device's precision differs from the CPU's.


def get_compile_mode(mode: str | None = None, default: str = "auto") -> str:
    """Return `mode`, or else the value of HCGNET_COMPILE, or else `default`."""
    if (mode := mode or os.environ.get(_COMPILE_VARIABLE) or default) not in _COMPILE_MODES:
        raise InputError(f"compile and {_COMPILE_VARIABLE} must be one of {', '.join(_COMPILE_MODES)}, not {mode!r}")
    return mode


class UpsamplingModel:
    """One or more networks on a device, of which each frame uses the one that was trained for its scale factor."""

    def __init__(
        self,
        weights: Mapping[Path, Weights],
        device: torch.device,
        compile: str | None = None,
        precision: torch.dtype | None = None,
    ) -> None:
        """Move the networks of `weights` to `device`, in place. `precision` defaults to the device's fastest."""
        self.weights = weights
        self.device = device
        self.compile = get_compile_mode(compile)
        self._descriptors = {path: stored.descriptor for path, stored in weights.items()}
        for descriptor in self._descriptors.values():
            self.precision = descriptor.move_to_device(device, precision or get_fastest_dtype(device))
            if isinstance(descriptor, RealtimeDescriptor) and device.type == "cpu" and self.compile != "off":
                descriptor.filtered_network.compiled = BackgroundCompiledModule(
                    "The network",
                    FlatInputNetwork(descriptor.network),
                    _create_test_inputs,
                    _check_outputs,
                    self.compile == "wait",
                )

    @classmethod
    def load(
        cls, weights: str | Path, device: str, compile: str | None = None, precision: torch.dtype | None = None
    ) -> "UpsamplingModel":
        """Load a shipped name or a file. A GPU must reproduce the CPU's result, or `auto` falls back to the CPU."""
        loaded = load_weights(weights)
        selected = select_device(device)
        if selected.type == "cuda":
            try:
                check_device(loaded, selected, precision)
            except (RuntimeError, MemoryError, AssertionError) as error:  # A torch without CUDA asserts.
                message = f"device '{selected}' fails its check against the CPU: {format_exception(error)}"
                if device != "auto":
                    raise InputError(message) from error
                log.warning("Running on the CPU, because %s", message)
                selected = torch.device("cpu")
                precision = precision if precision == torch.float32 else None
        model = cls(loaded, selected, compile, precision)
        log.info("Weights %s on %s in %s", weights, selected, str(model.precision).removeprefix("torch."))
        return model

    def upsample(self, color: Tensor, depth: Tensor, scale_factor: float) -> tuple[Tensor, Tensor]:
        """Return depth and confidence, (H, W), for uint8 RGB (H, W, 3) and registered depth (h, w) in meters."""
        descriptor = self._descriptors[select_weights(scale_factor, self.weights)]
        output, confidence = descriptor.upsample(color[None], depth[None])
        return output[0], confidence[0]


def _create_test_inputs(color: Tensor, depth: Tensor, *layout_fields: Tensor) -> list[Tensor]:
    return [*(image[None] for image in create_test_images(color.shape[1:], depth.shape[1:])), *layout_fields]


def _check_outputs(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> None:
    check_agreement(actual[0], expected[0])
    check_agreement(actual[1], expected[1], tolerance=_CONFIDENCE_TOLERANCE)


@torch.inference_mode()
def check_device(weights: Mapping[Path, Weights], device: torch.device, precision: torch.dtype | None) -> None:
    """Raise MismatchError unless `device` gives the depth that the CPU gives in float32, on a small test frame."""
    color, depth = create_test_images((192, 256, 3), (48, 64))

    def upsample_on(device: torch.device, precision: torch.dtype | None) -> Tensor:
        model = UpsamplingModel(deepcopy(weights), device, "off", precision)
        return model.upsample(color.to(device), depth.to(device), scale_factor=4)[0]

    actual = upsample_on(device, precision)
    check_agreement(actual, upsample_on(torch.device("cpu"), torch.float32), _MAX_DEVICE_MISMATCH)
