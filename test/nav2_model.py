"""A model of Nav2's observation buffer and voxel layer, for a robot that stands at the origin of a local costmap.

It was checked against obstacle_layer.cpp, observation_buffer.cpp, voxel_layer.cpp and voxel_grid.hpp.
"""

from pathlib import Path

import numpy as np
import yaml

CONFIG_PATH = Path(__file__).parents[1] / "config/nav2_costmap.yaml"
RESOLUTION_M = 0.05
# The values of nav2_bringup's parameter file, and the defaults of a source
STOCK_LAYER = {"origin_z": 0.0, "z_resolution": 0.05, "z_voxels": 16, "max_obstacle_height": 2.0}
STOCK_SCAN = {"topic": "/scan", "max_obstacle_height": 2.0, "clearing": True}
SOURCE_DEFAULTS = {
    "data_type": "LaserScan",
    "marking": True,
    "clearing": False,
    "min_obstacle_height": 0.0,
    "max_obstacle_height": 0.0,
    "obstacle_max_range": 2.5,
    "raytrace_max_range": 3.0,
}


class VoxelLayer:
    """The stock voxel layer, merged with the shipped configuration."""

    def __init__(self, size_m=3, namespace="", distro="kilted"):
        shipped = yaml.safe_load(CONFIG_PATH.read_text())["local_costmap"]["local_costmap"]["ros__parameters"]
        self.layer = {**STOCK_LAYER, "scan": STOCK_SCAN, **shipped["voxel_layer"]}
        self.sources = [SOURCE_DEFAULTS | self.layer[name] for name in self.layer["observation_sources"].split()]
        prefix = f"{namespace}/local_costmap" if distro in ("humble", "jazzy") else namespace
        for source in self.sources:
            if not source["topic"].startswith("/"):
                source["topic"] = f"{prefix}/{source['topic']}"
        cell_count = round(size_m / RESOLUTION_M)
        self.marked = np.zeros((cell_count, cell_count, min(self.layer["z_voxels"], 16)), bool)
        self._origin = np.array([-size_m / 2, -size_m / 2, self.layer["origin_z"]])
        self._voxel_size = np.array([RESOLUTION_M, RESOLUTION_M, self.layer["z_resolution"]])

    @property
    def lethal(self):
        """The 2D mask of lethal cells: one marked voxel in a column is enough."""
        return self.marked.any(2)

    def update(self, clouds, pose):
        """Clear and then mark. `clouds` maps topics to (n, 3) points, and `pose` maps those to the costmap's frame."""
        sensor = pose.matrix[:3, 3]
        observations = []
        for source in self.sources:
            if source["topic"] in clouds and source["data_type"] == "PointCloud2":
                points = clouds[source["topic"]] @ pose.matrix[:3, :3].T + sensor
                z = points[:, 2]
                is_accepted = (z >= source["min_obstacle_height"]) & (z <= source["max_obstacle_height"])
                observations.append((source, points[is_accepted]))
        for source, points in observations:
            if source["clearing"]:
                self._clear_rays(sensor, points, source["raytrace_max_range"])
        for source, points in observations:
            if source["marking"]:
                is_in_range = np.linalg.norm(points - sensor, axis=1) < source["obstacle_max_range"]
                cells = self._convert_to_grid(points[is_in_range & (points[:, 2] <= self.layer["max_obstacle_height"])])
                self.marked[tuple(cells[self._is_inside(cells)].astype(int).T)] = True

    def _convert_to_grid(self, points):
        return (points - self._origin) / self._voxel_size

    def _is_inside(self, cells):
        return ((cells >= 0) & (cells < self.marked.shape)).all(-1)

    def _clear_rays(self, sensor, points, max_range):
        start = self._convert_to_grid(sensor)
        if not self._is_inside(start):
            return
        # A ray stops two cells before its point, and at the grid's boundary.
        rays = points - sensor
        rays *= (1 - 2 * RESOLUTION_M / np.linalg.norm(rays, axis=1, keepdims=True)).clip(0) / self._voxel_size
        with np.errstate(divide="ignore"):
            exits = np.where(rays > 0, self.marked.shape - start, start) / np.abs(rays)
        rays *= np.minimum(1, exits.min(1, keepdims=True) - 1e-5)

        # Bresenham's line from the sensor's voxel to the end point's voxel, limited to max_range in cells
        offsets = (start + rays).astype(int) - start.astype(int)
        lengths = np.abs(offsets).max(1)
        fractions = np.minimum(1, np.ceil(max_range / RESOLUTION_M) / np.linalg.norm(rays, axis=1).clip(1e-9))
        lines = np.unique(np.column_stack([offsets, lengths, (fractions * lengths).astype(int)]), axis=0)
        for step in range(lines[:, 4].max(initial=-1) + 1):
            offsets, lengths, _ = np.split(lines[lines[:, 4] >= step], [3, 4], axis=1)
            cells = start.astype(int) + np.sign(offsets) * ((lengths // 2 + step * np.abs(offsets)) // lengths.clip(1))
            self.marked[tuple(cells.T)] = False
