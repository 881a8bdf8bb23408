"""Estimates how much earlier or later than its color image a depth image is exposed.

A camera that rotates between the two exposures misaligns them by its angular velocity times that offset.
"""

import math

import numpy as np

from hcgnet_ros.calibration.edges import MIN_EDGE_COUNT, EdgeMap, EdgePair, ProjectedEdges
from hcgnet_ros.utils.types import Array

MAX_CORRECTION_DEG = 3.0
MAX_TIME_OFFSET_S = 0.06
MIN_FRAME_COUNT = 4
_OFFSETS_S = np.linspace(-MAX_TIME_OFFSET_S, MAX_TIME_OFFSET_S, 81)
_ZERO_INDEX = len(_OFFSETS_S) // 2
_DECAY = 0.85  # For each frame with motion. The offset drifts with the exposure time.
_MIN_GAIN = 0.05  # Of edge presence, against an offset of 0
_MIN_GAIN_TO_DEVIATION = 1.0
_MIN_CORRECTION_PX = 0.75
_EDGE_COUNT = 500
_MIN_STATIC_EDGE_COUNT = 12


class TimeOffsetEstimator:
    """Accumulates, over the frames of one stream, how much each candidate offset improves the edge alignment."""

    def __init__(self) -> None:
        self.frame_count = 0
        self.offset_s = 0.0  # Exposure time of depth minus that of color. It is 0 until the evidence is consistent.
        self._moments = np.zeros((3, len(_OFFSETS_S)))  # Decayed sums of 1, the gain, and its square

    def update(self, edges: ProjectedEdges, presence: EdgeMap, velocity: Array) -> None:
        """Add the evidence of one frame.

        Args:
            edges: The depth edges, projected with the given calibration.
            presence: The color edges.
            velocity: The camera's (6,) angular and linear velocity in its own frame, in rad/s and m/s.
        """
        edges = edges.subsample(_EDGE_COUNT)
        if edges.size < MIN_EDGE_COUNT or edges.compute_displacement(velocity * MAX_TIME_OFFSET_S / 2) < 2:
            return
        scores = presence.sample(edges, np.outer(_OFFSETS_S, velocity)).mean(1)
        gains = scores - scores[_ZERO_INDEX]
        self.frame_count += 1
        self._moments = _DECAY * self._moments + gains ** np.arange(3)[:, None]
        mean, mean_square = self._moments[1:] / self._moments[0]
        best = int(mean.argmax())
        deviation = math.sqrt(max(mean_square[best] - mean[best] ** 2, 0))
        is_consistent = mean[best] > max(_MIN_GAIN, _MIN_GAIN_TO_DEVIATION * deviation)
        self.offset_s = float(_OFFSETS_S[best]) if is_consistent and self.frame_count >= MIN_FRAME_COUNT else 0.0

    def compute_correction(self, edges: ProjectedEdges, presence: EdgeMap, velocity: Array) -> Array | None:
        """Return the rotation vector that takes depth to the time of its color image, or None for no correction.

        The arguments are those of `update`. The edges of a frame can reject a correction, but never cause one.
        """
        rotation = velocity[:3] * self.offset_s
        rotation = rotation * min(1, math.radians(MAX_CORRECTION_DEG) / max(float(np.linalg.norm(rotation)), 1e-9))
        edges = edges.subsample(_EDGE_COUNT)
        if edges.compute_displacement(rotation) < _MIN_CORRECTION_PX:
            return None
        before, after = presence.sample(edges, np.stack([np.zeros(3), rotation])).mean(1)
        return rotation if after > before else None


def has_static_edges(edges: ProjectedEdges, previous: ProjectedEdges, twist: Array, pair: EdgePair) -> bool:
    """Return whether the depth edges in some image region stayed in place although `twist` should have moved them.

    Then either the motion belongs to a large object, or part of the robot is in view. No rotation is valid for both.

    Args:
        edges: The depth edges of the current frame.
        previous: Those of the previous frame.
        twist: The (6,) motion measured in the color images between the two.
        pair: The current frame.
    """
    was_edge = np.zeros((2, *pair.camera.shape), bool)
    was_edge[(previous.axes, *previous.pixels[::-1].round().astype(int))] = True
    edges = edges.select(np.abs((twist[:, None] * edges.normal_jacobian).sum(0)) > pair.tolerance_px)
    groups = 2 * edges.compute_regions(pair.camera) + edges.axes
    static_counts = np.bincount(groups, was_edge[(edges.axes, *edges.pixels[::-1].round().astype(int))])
    return bool((static_counts > np.maximum(_MIN_STATIC_EDGE_COUNT, np.bincount(groups) / 2)).any())
