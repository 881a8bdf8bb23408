"""The score of a calibration on many frames, and its optimization.

An increment has eight elements here: rotation, translation, time offset in seconds, and edge dilation in radians.
Depth cameras widen or erode the foreground, and the dilation compensates for that.
"""

import math
from collections.abc import Callable, Sequence
from itertools import product
from typing import NamedTuple

import numpy as np

from hcgnet_ros.calibration.edges import (
    MIN_EDGE_COUNT,
    DepthEdges,
    EdgeMap,
    ProjectedEdges,
    apply_increment,
    create_rotation_grid,
    project_edges,
)
from hcgnet_ros.geometry.camera import Camera, Transform
from hcgnet_ros.utils.types import Array

PARAMETER_COUNT = 8
ROTATION, TRANSLATION, TIME_OFFSET, DILATION = slice(0, 3), slice(3, 6), 6, 7
MAX_TRANSLATION_M, MAX_ROTATION_DEG = 0.1, 6.0
_POPULATION_SIZE, _ELITE_SIZE = 100, 12
_MIN_GROUP_SIZE = 8


class Observation(NamedTuple):
    """A depth image and one color image."""

    edges: DepthEdges
    contrast: Array  # (2, H, W), from `compute_contrast`
    stamp_offset_s: float = 0.0  # The color stamp minus the depth stamp
    flow: Array | None = None  # (h, w, 2): the optical flow of the color image, in image widths per second


class CalibrationEstimate(NamedTuple):
    """The depth-to-color transform, the time offset, and the angle by which the camera fattens objects."""

    transform: Transform
    time_offset_s: float = 0.0
    edge_dilation_rad: float = 0.0

    def apply_increment(self, increment: Array) -> "CalibrationEstimate":
        """Return the estimate after an increment of eight elements."""
        return CalibrationEstimate(
            apply_increment(self.transform, increment[:6]),
            self.time_offset_s + increment[TIME_OFFSET],
            self.edge_dilation_rad + increment[DILATION],
        )


class EdgeAlignmentObjective:
    """The mean color contrast under the depth edges, minus its value by chance.

    Args:
        observations: The frames.
        camera: The intrinsics of their contrast maps.
        sigma_px: The blur of those maps. A larger one widens the basin of convergence.
        edge_count: The most edges to use in total.
    """

    def __init__(self, observations: Sequence[Observation], camera: Camera, sigma_px: float, edge_count: int) -> None:
        self.observations = observations
        self.camera = camera
        self.sigma_px = sigma_px
        self._edges_per_frame = max(edge_count // len(observations), 50)
        self._maps = [EdgeMap(observation.contrast, sigma_px) for observation in observations]

    def project_frames(self, estimate: CalibrationEstimate, margin: float = 0.05) -> list[ProjectedEdges]:
        """Return each frame's depth edges at the time of its color image. `margin` is in image widths."""
        camera, frames = self.camera, []
        for observation in self.observations:
            edges = project_edges(observation.edges, estimate.transform, camera, margin * camera.width)
            edges = edges.subsample(self._edges_per_frame)
            velocity = np.zeros_like(edges.pixels)
            if observation.flow is not None:
                size = np.array(observation.flow.shape[1::-1])[:, None]
                x, y = (edges.pixels * size / [[camera.width], [camera.height]]).clip(0, size - 1).astype(int)
                velocity = camera.width * observation.flow[y, x].T
            outward = camera.fx * edges.signs * np.stack([1 - edges.axes, edges.axes])
            pixels = edges.pixels + velocity * (observation.stamp_offset_s - estimate.time_offset_s)
            pixels = pixels + outward * estimate.edge_dilation_rad
            jacobian = np.concatenate([edges.jacobian, -velocity[:, None], outward[:, None]], 1)
            frames.append(edges._replace(pixels=pixels.astype(np.float32), jacobian=jacobian.astype(np.float32)))
        return frames

    def linearize(self, estimate: CalibrationEstimate) -> Callable[[Array], Array]:
        """Return a function from (K, 8) increments of `estimate` to their (K,) scores."""
        frames = list(zip(self._maps, self.project_frames(estimate)))
        count = max(sum(edges.size for _, edges in frames), min(self._edges_per_frame, MIN_EDGE_COUNT))

        def compute_scores(increments: Array) -> Array:
            sums = [(edge_map.sample(edges, increments) - edge_map.mean).sum(1) for edge_map, edges in frames]
            return np.asarray(np.sum(sums, 0) / count)

        return compute_scores

    def compute_score(self, estimate: CalibrationEstimate) -> float:
        """Return how well the depth edges align with color edges under `estimate`. Higher is better."""
        return float(self.linearize(estimate)(np.zeros((1, PARAMETER_COUNT)))[0])

    def compute_significance(self, estimate: CalibrationEstimate) -> float:
        """Return by how many standard deviations `estimate` outscores arbitrary rotations of it, of 1.5 to 6 deg."""
        rotations = create_rotation_grid(MAX_ROTATION_DEG, math.radians(0.6))
        rotations = rotations[np.linalg.norm(rotations, axis=1) > math.radians(1.5)]
        scores = self.linearize(estimate)(np.vstack([np.zeros(3), rotations]))
        return float((scores[0] - scores[1:].mean()) / (scores[1:].std() + 0.005))

    def compute_group_gains(self, new: CalibrationEstimate, old: CalibrationEstimate) -> Array:
        """Return the increase in contrast from `old` to `new` for each independent group of edges."""
        new_frames, old_frames = self.project_frames(new, math.inf), self.project_frames(old, math.inf)
        gains = []
        for edge_map, new_edges, old_edges in zip(self._maps, new_frames, old_frames):
            # The sizes differ only if `old` puts edges behind the camera.
            baseline = edge_map.sample(old_edges)[0] if new_edges.size == old_edges.size else edge_map.mean
            gains.append(edge_map.sample(new_edges)[0] - baseline)
        return np.bincount(self._assign_groups(_concatenate_edges(new_frames)), np.concatenate(gains))

    def compute_information(self, estimate: CalibrationEstimate) -> Array:
        """Return the (8, 8) inverse covariance of an increment, for an error of one pixel in each group of edges."""
        edges = _concatenate_edges(self.project_frames(estimate))
        groups = self._assign_groups(edges)
        group_sizes = np.bincount(groups)[groups]
        jacobian = edges.normal_jacobian.astype(float)
        return np.asarray((jacobian * (group_sizes >= _MIN_GROUP_SIZE) / group_sizes) @ jacobian.T)

    def _assign_groups(self, edges: ProjectedEdges) -> Array:
        """Edges with the same region, side, distance and speed carry the same information, in whichever frame."""
        inverse_depth = edges.jacobian[0, 3] / self.camera.fx
        speed = edges.normal_jacobian[TIME_OFFSET] / self.camera.fx
        regions = edges.compute_regions(self.camera)
        keys = np.column_stack(
            [regions, edges.axes, edges.signs, np.log(inverse_depth) // 0.25, np.round(speed / 0.15)]
        )
        return np.unique(keys, axis=0, return_inverse=True)[1].ravel()


def _concatenate_edges(frames: Sequence[ProjectedEdges]) -> ProjectedEdges:
    return ProjectedEdges(*(np.concatenate(arrays, -1) for arrays in zip(*frames)))


def find_initial_estimates(
    objective: EdgeAlignmentObjective, center: CalibrationEstimate, with_translation: bool, count: int
) -> list[CalibrationEstimate]:
    """Return the best `count` points of a grid around `center`: rotations, and optionally sideways translations."""
    tilts = create_rotation_grid(MAX_ROTATION_DEG, 1.5 * objective.sigma_px / objective.camera.fx)
    tilts = np.pad(tilts, ((0, 0), (0, PARAMETER_COUNT - 3)))
    translations = np.linspace(-MAX_TRANSLATION_M, MAX_TRANSLATION_M, 9) if with_translation else [0]
    candidates = []
    for roll in np.radians(np.linspace(-4.5, 4.5, 7)):
        origin = center.apply_increment(np.array([0, 0, roll, 0, 0, 0, 0, 0]))
        compute_scores = objective.linearize(origin)
        for x, y in product(translations, repeat=2):
            if math.hypot(x, y) <= 1.15 * MAX_TRANSLATION_M:
                increments = tilts + np.array([0, 0, 0, x, y, 0, 0, 0])
                scores = compute_scores(increments)
                candidates.append((scores.max(), origin.apply_increment(increments[scores.argmax()])))
    return [estimate for _, estimate in sorted(candidates, key=lambda candidate: -candidate[0])[:count]]


def optimize_dilation(objective: EdgeAlignmentObjective, estimate: CalibrationEstimate) -> CalibrationEstimate:
    """Return `estimate` with the edge dilation that scores best."""
    steps = np.linspace(-0.02, 0.02, 41) - estimate.edge_dilation_rad
    increments = np.outer(steps, np.arange(PARAMETER_COUNT) == DILATION)
    return estimate.apply_increment(increments[objective.linearize(estimate)(increments).argmax()])


def optimize_cem(
    objective: EdgeAlignmentObjective, estimate: CalibrationEstimate, free_mask: Array, radius_px: float
) -> CalibrationEstimate:
    """Maximize `objective` by the cross-entropy method.

    Args:
        objective: The score.
        estimate: The initial value.
        free_mask: (8,): True for the parameters that may change.
        radius_px: The typical displacement of the edges in the first population.
    """
    rng = np.random.default_rng(0)
    compute_scores = objective.linearize(estimate)
    jacobian = _concatenate_edges(objective.project_frames(estimate)).normal_jacobian[free_mask].astype(float)
    max_stddev = np.array([0.05] * 3 + [0.03] * 4 + [0.005])[free_mask]
    precision = jacobian @ jacobian.T / max(jacobian.shape[1], 1) * free_mask.sum() / radius_px**2
    mean = np.zeros(free_mask.sum())
    covariance = np.linalg.inv(precision + np.diag(max_stddev**-2))
    increments = np.zeros((_POPULATION_SIZE, PARAMETER_COUNT))
    for _ in range(12):
        noise = rng.standard_normal((_POPULATION_SIZE, len(mean)))
        increments[:, free_mask] = mean + noise @ np.linalg.cholesky(covariance).T
        elite = increments[np.argsort(-compute_scores(increments))[:_ELITE_SIZE]][:, free_mask]
        # The spread is taken about the old mean, so that it stays wide in the direction of progress.
        covariance = 0.3 * covariance + 0.7 * (elite - mean).T @ (elite - mean) / _ELITE_SIZE
        mean = elite.mean(0)
    increments[0, free_mask] = mean
    return estimate.apply_increment(increments[0])
