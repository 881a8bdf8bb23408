"""Device and precision selection, and transfers between host and device."""

import os
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hcgnet_ros.utils.errors import InputError
from hcgnet_ros.utils.types import Array

TensorFunction = Callable[..., Any]  # Takes tensors and returns one or several
_MIN_TORCH_VERSION = "2.1"
_MIN_THREAD_COUNT = 4


def select_device(name: str) -> torch.device:
    """Resolve `auto`, `cpu`, `cuda` or `cuda:N`. Raise InputError if the device is unknown or unavailable."""
    if torch.__version__ < _MIN_TORCH_VERSION:
        raise InputError(f"torch {torch.__version__} is too old; install {_MIN_TORCH_VERSION} or later")
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if not (match := re.fullmatch(r"cpu|cuda(?::(0|[1-9][0-9]*))?", name)):
        raise InputError(f"device '{name}' is unknown; use auto, cpu, cuda or cuda:N")
    if name != "cpu" and int(match[1] or 0) >= torch.cuda.device_count():
        reason = "is built without CUDA" if torch.version.cuda is None else f"sees {torch.cuda.device_count()} GPU(s)"
        raise InputError(f"device '{name}' is not available: torch {torch.__version__} {reason}")
    return torch.device(name)


def get_fastest_dtype(device: torch.device) -> torch.dtype:
    """Return the floating-point type in which convolutions run fastest on `device`."""
    if device.type == "cuda":
        return torch.float16
    return torch.bfloat16 if supports_bfloat16(device) else torch.float32


def supports_bfloat16(device: torch.device) -> bool:
    """Return whether `device` has bfloat16 instructions. Emulated bfloat16 is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return bool(getattr(torch.cpu, "_is_avx512_bf16_supported", bool)())


def reserve_cpu_core() -> None:
    """Give torch one thread fewer, unless it has at most four or OMP_NUM_THREADS is set.

    Its threads synchronize after each operation, so one that shares a core with another process stalls them all.
    """
    if "OMP_NUM_THREADS" not in os.environ and torch.get_num_threads() > _MIN_THREAD_COUNT:
        torch.set_num_threads(torch.get_num_threads() - 1)


def to_device(array: Array, device: torch.device) -> Tensor:
    """Copy `array` to a GPU asynchronously, through pinned memory. On a CPU the tensor may share its memory."""
    tensor = torch.from_numpy(np.require(array, requirements=("C", "W")))
    if device.type == "cuda":
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=True)


def to_host(tensors: Sequence[Tensor]) -> list[Array]:
    """Return contiguous arrays in pageable memory. This blocks until the GPU has computed the tensors."""
    return [tensor.contiguous().cpu().numpy() for tensor in tensors]


def synchronize_device(device: torch.device) -> None:
    """Block until the current CUDA stream of `device` is idle. Do nothing on a CPU."""
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()
