"""Color-guided depth super-resolution for ROS 2."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hcgnet_ros.models.weights import load_network
    from hcgnet_ros.pipeline.api import DepthPipeline, Upsampler

__all__ = ["DepthPipeline", "Upsampler", "load_network"]
_MODULES = {"DepthPipeline": "pipeline.api", "Upsampler": "pipeline.api", "load_network": "models.weights"}


def __getattr__(name: str) -> Any:
    # Exports are lazy, because `ros2 launch` imports this package on a Python that may have no torch.
    if name in _MODULES:
        return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
