"""Binary PLY output."""

from pathlib import Path

import numpy as np

from hcgnet_ros.geometry.point_cloud import PointCloud, remove_invalid_points
from hcgnet_ros.io.filesystem import write_atomically

_PROPERTIES = ("float x", "float y", "float z", "uchar red", "uchar green", "uchar blue")
_BYTE_INDICES = [*range(12), 14, 13, 12]  # A point is three floats, then blue, green, red and a padding byte.


def write_ply(path: Path, cloud: PointCloud) -> None:
    """Write the valid points of `cloud` atomically, with their colors."""
    points = remove_invalid_points(cloud)[0].view(np.uint8)
    header = ["ply", "format binary_little_endian 1.0", f"element vertex {len(points)}"]
    header += [*(f"property {declaration}" for declaration in _PROPERTIES), "end_header", ""]
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes("\n".join(header).encode() + points[:, _BYTE_INDICES].tobytes())
