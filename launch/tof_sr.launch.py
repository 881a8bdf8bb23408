"""Depth super-resolution for a ToF module beside a separate color camera."""

from typing import Any

from hcgnet_ros.parameters.launch_config import TOF_ARGUMENTS
from hcgnet_ros.ros.launch_description import create_launch_description


def generate_launch_description() -> Any:
    """Return the launch description."""
    return create_launch_description(TOF_ARGUMENTS)
