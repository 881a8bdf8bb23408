"""Depth super-resolution for an RGB-D camera. `camera:=` selects its driver's topics."""

from typing import Any

from hcgnet_ros.parameters.launch_config import KINECT_ARGUMENTS
from hcgnet_ros.ros.launch_description import create_launch_description


def generate_launch_description() -> Any:
    """Return the launch description."""
    return create_launch_description(KINECT_ARGUMENTS)
