"""Builds OctoMaps from raw and from processed depth, and counts their occupied and false voxels.

Usage: python scripts/octomap_voxels.py SEQUENCE_DIRECTORY

The directory holds registered `color/` and `depth/` images, `color.yaml`, and camera-to-world poses in `poses.csv`.
Every third frame is mapped, and the raw depth of the others is the reference. Needs Debian's octomap-tools.
"""

import csv
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import cv2
import numpy as np

from hcgnet_ros.filters.obstacle_cloud import compute_obstacle_points
from hcgnet_ros.geometry.camera import Camera, Transform, get_camera_rays
from hcgnet_ros.io.calibration import read_rig
from hcgnet_ros.io.images import read_color, read_depth
from hcgnet_ros.pipeline.api import DepthPipeline
from hcgnet_ros.utils.types import Array

VOXEL_SIZE_M = 0.05
VOXEL_KEY_WEIGHTS = (1, 2**12, 2**24)
MAX_DEPTH_M = 4.0
MAPPING_PERIOD = 3  # Frames


def build_octomap(scans: list[tuple[Transform, Array]]) -> Array:
    """Return the (n, 3) centers of the occupied voxels, for poses with (n, 3) points in the camera's frame."""
    with tempfile.TemporaryDirectory() as directory:
        with Path(directory, "scans.log").open("w") as log:
            for pose, points in scans:
                offsets = points[points[:, 2] < MAX_DEPTH_M] @ pose.matrix[:3, :3].T
                # One point for each voxel, as with OctoMap's `discretize` option
                keys = np.floor((offsets + pose.translation) / VOXEL_SIZE_M) @ VOXEL_KEY_WEIGHTS
                print("NODE", *pose.translation, 0, 0, 0, file=log)
                np.savetxt(log, offsets[np.unique(keys, return_index=True)[1]], "%.6f")
        commands = "log2graph scans.log scans.graph", f"graph2tree -i scans.graph -o map.bt -res {VOXEL_SIZE_M}"
        for command in (*commands, "bt2vrml map.bt"):
            subprocess.run(command.split(), cwd=directory, check=True, capture_output=True)
        vrml = Path(directory, "map.bt.wrl").read_text()
    centers = []
    for *center, size in np.array(re.findall(r"translation (\S+) (\S+) (\S+)[^T]*?size (\S+)", vrml), float):
        count = round(size / VOXEL_SIZE_M)  # The octree merges equal voxels.
        centers.append((np.indices((count,) * 3).reshape(3, -1).T - (count - 1) / 2) * VOXEL_SIZE_M + center)
    return np.concatenate(centers)


def count_false_voxels(centers: Array, camera: Camera, references: list[tuple[Transform, Array]]) -> int:
    """Count the voxels that at least three reference frames see through, and that are in front of most that see them.

    A frame sees through a voxel if all depth within one voxel of its center's ray is over two voxels farther.
    """
    balance = np.zeros(len(centers), int)
    free_count = np.zeros(len(centers), int)
    for pose, depth in references:
        points = (centers - pose.translation) @ pose.matrix[:3, :3]
        z = points[:, 2].clip(1e-3)
        pixels = cv2.projectPoints(points, np.zeros(3), np.zeros(3), camera.matrix, np.array(camera.distortion))[0]
        columns, rows = pixels[:, 0].clip(-1, 1e4).round().astype(int).T
        is_visible = (z > 0.3) & (columns >= 0) & (columns < camera.width) & (rows >= 0) & (rows < camera.height)
        radii = np.ceil(camera.fx * VOXEL_SIZE_M / z).astype(int)
        known_depth = np.nan_to_num(depth, nan=np.inf)
        for index in np.flatnonzero(is_visible):
            row, column, radius = rows[index], columns[index], radii[index]
            window = known_depth[max(row - radius, 0) : row + radius + 1, max(column - radius, 0) : column + radius + 1]
            gap = window.min() - z[index]
            if np.isfinite(depth[row, column]) and gap > -2 * VOXEL_SIZE_M:
                is_free = gap > 2 * VOXEL_SIZE_M
                free_count[index] += is_free
                balance[index] += 1 if is_free else -1
    return int(np.sum((free_count >= 3) & (balance > 0)))


def compute_coverage(centers: Array, expected_centers: Array) -> float:
    """Return the fraction of `expected_centers` that are at or adjacent to one of `centers`."""
    neighbors = np.indices((3, 3, 3)).reshape(3, -1).T - 1
    dilated = (np.floor(centers / VOXEL_SIZE_M)[:, None] + neighbors) @ VOXEL_KEY_WEIGHTS
    return float(np.isin(np.floor(expected_centers / VOXEL_SIZE_M) @ VOXEL_KEY_WEIGHTS, dilated).mean())


def main(directory: Path) -> None:
    """Print one row for each source of points."""
    camera = read_rig(directory).depth
    pipeline = DepthPipeline(directory)
    scans: dict[str, list[tuple[Transform, Array]]] = {"raw depth": [], "~/points": [], "~/obstacles": []}
    references = []
    for index, row in enumerate(csv.DictReader((directory / "poses.csv").read_text().splitlines())):
        values = [float(row[key]) for key in ("tx", "ty", "tz", "qx", "qy", "qz", "qw")]
        pose = Transform.from_quaternion(values[:3], values[3:])
        depth = read_depth(directory / f"depth/{row['name']}.png")
        if index % MAPPING_PERIOD:
            references.append((pose, depth))
            continue
        color = read_color(next(directory.glob(f"color/{row['name']}.*")))
        scans["raw depth"].append((pose, (get_camera_rays(camera) * depth).reshape(3, -1).T))
        scans["~/points"].append((pose, pipeline(color, depth).cloud.reshape(-1, 4)[:, :3].copy()))
        scans["~/obstacles"].append((pose, compute_obstacle_points(depth, camera, VOXEL_SIZE_M)))
    maps = {name: build_octomap(source_scans) for name, source_scans in scans.items()}
    for name, centers in maps.items():
        false_count = count_false_voxels(centers, camera, references)
        coverage = compute_coverage(centers, maps["raw depth"])
        print(f"{name}: {len(centers)} occupied voxels, {false_count} false, {coverage:.1%} of the raw map covered")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
