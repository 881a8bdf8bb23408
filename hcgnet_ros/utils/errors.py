"""Exception types, their classification, and the text that users see for them."""

import errno
import logging
import sys
from enum import Enum

log = logging.getLogger(__name__)

_ROS_PACKAGES = ("rclpy", "sensor_msgs", "geometry_msgs", "diagnostic_msgs", "tf2_msgs")
_PIP_REQUIREMENTS = {
    "cv2": "opencv-python-headless",
    "h5py": "h5py",
    **dict.fromkeys(("rosbags", "lz4"), "rosbags"),
    **dict.fromkeys(("onnx", "onnxscript", "onnxruntime"), 'onnxscript onnxruntime "ml_dtypes<0.7"'),
}
_MAX_MESSAGE_LENGTH = 300
_MAX_WARNING_COUNT = 100


class InputError(ValueError):
    """An invalid frame, file or parameter. The message names the cause."""


class ErrorCategory(Enum):
    """The cause of an exception. Each value is a phrase for the log."""

    INPUT = "invalid input"
    OUT_OF_MEMORY = "out of memory"
    DEVICE = "device error"
    INTERNAL = "unexpected error"


def classify_error(error: BaseException) -> ErrorCategory:
    """Classify an exception by its type and error code, never by its message.

    An exception of no known type takes the category of the one that it was raised from. Torch raises a plain
    RuntimeError for a failed CPU allocation, and before version 2.8 for CUDA errors other than out of memory. Those
    are INTERNAL, so always log `format_exception(error)` with the category.
    """
    # A library that was never imported cannot have raised, and launch files must not import these two.
    torch = sys.modules.get("torch")
    cv2 = sys.modules.get("cv2")
    if isinstance(error, InputError):
        return ErrorCategory.INPUT
    if (
        isinstance(error, MemoryError)
        or (isinstance(error, OSError) and error.errno == errno.ENOMEM)
        or (torch and isinstance(error, torch.cuda.OutOfMemoryError))
        or (cv2 and isinstance(error, cv2.error) and error.code == cv2.Error.StsNoMem)
    ):
        return ErrorCategory.OUT_OF_MEMORY
    if torch and isinstance(error, (torch.cuda.CudaError, getattr(torch, "AcceleratorError", ()))):
        return ErrorCategory.DEVICE
    return classify_error(error.__cause__) if error.__cause__ else ErrorCategory.INTERNAL


def format_exception(error: BaseException) -> str:
    """Return the exception's type and message on one line of bounded length."""
    message = " ".join(str(error).split())[:_MAX_MESSAGE_LENGTH]
    return f"{type(error).__name__}: {message or classify_error(error).value}"


def format_import_error(error: ModuleNotFoundError) -> str:
    """Return a message that names the interpreter, the missing package and how to install it."""
    package = (error.name or "").partition(".")[0]
    if package in _ROS_PACKAGES:
        hint = "Source your ROS 2 installation first"
    elif package in _PIP_REQUIREMENTS:
        hint = f"Run `{sys.executable} -m pip install {_PIP_REQUIREMENTS[package]}`"
    else:
        hint = (
            "Install it for that interpreter. If it is in a venv, activate that and rebuild with "
            "`python -m colcon build`, so that the node starts with the venv's Python"
        )
    return f"{sys.executable} cannot import {package}. {hint}"


class WarnOnce:
    """A callable that logs each distinct non-empty warning once, for conditions that recur on every frame."""

    def __init__(self) -> None:
        self._logged: set[str] = set()

    def __call__(self, message: str) -> None:
        """Log `message`, unless it is empty, was logged before, or 100 others were."""
        if message and message not in self._logged and len(self._logged) < _MAX_WARNING_COUNT:
            self._logged.add(message)
            log.warning("%s", message)
