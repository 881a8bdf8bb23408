"""Targetless calibration of the depth-to-color transform and the time offset, validated on held-out data."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import compress
from typing import NamedTuple

import cv2
import numpy as np

from hcgnet_ros.calibration.edges import MIN_EDGE_COUNT, DepthEdges, compute_contrast, compute_reprojection_distance
from hcgnet_ros.calibration.objective import (
    MAX_ROTATION_DEG,
    MAX_TRANSLATION_M,
    PARAMETER_COUNT,
    ROTATION,
    TIME_OFFSET,
    TRANSLATION,
    CalibrationEstimate,
    EdgeAlignmentObjective,
    Observation,
    find_initial_estimates,
    optimize_cem,
    optimize_dilation,
)
from hcgnet_ros.geometry.camera import Camera
from hcgnet_ros.utils.errors import InputError
from hcgnet_ros.utils.types import Array, RgbImage

WORKING_WIDTH = 640  # Of the color images
MIN_SIGNIFICANCE = 4.0  # Standard deviations, on the held-out data
# A parameter with a larger standard deviation is not observable, and keeps its initial value.
_MAX_STDDEV = np.array([*np.radians([0.5] * 3), 0.005, 0.005, 0.02, 0.008, 0.005])
_PRIOR_STDDEV = np.array([0.2] * 3 + [0.2] * 3 + [0.5, 0.1])
_MIN_CONTRAST = 0.02  # Mean of the contrast maps
_MIN_STANDARD_ERRORS = 2.0
_MIN_SCORE_RATIO = 1.4  # For one frame. Even a factory calibration scores less than the best fit to it.
_MIN_HELD_OUT_RATIO = 1.03
_MIN_VIEW_COUNT = 3
_HOLDOUT_INTERVAL = 3
_TILE_RAD = 0.1


@dataclass
class CalibrationFrame:
    """A depth image, and the rectified color images from around its time."""

    edges: DepthEdges
    colors: Sequence[tuple[float, RgbImage]]  # Each with its stamp minus the depth's in seconds, in ascending order
    camera: Camera  # Of the color images
    scale_factor: float  # Color pixels for each depth pixel
    flow_cache: dict[int, Array] = field(default_factory=dict)  # By the index in `colors`

    def find_nearest_color(self, time_offset_s: float) -> int:
        """Return the index of the color image that belongs to the depth under this time offset."""
        return int(np.argmin([abs(offset - time_offset_s) for offset, _ in self.colors]))

    def create_observation(self, time_offset_s: float, camera: Camera, with_flow: bool = True) -> Observation:
        """Pair the depth with the nearest color image, resized to `camera`."""
        index = self.find_nearest_color(time_offset_s)
        offset, color = self.colors[index]
        contrast = compute_contrast(cv2.resize(color, camera.shape[::-1], interpolation=cv2.INTER_AREA), camera)
        neighbors = [pair for pair in self.colors[max(index - 1, 0) : index + 2] if 0 < abs(pair[0] - offset) < 0.25]
        if not neighbors or not with_flow:
            return Observation(self.edges, contrast)
        if index not in self.flow_cache:
            estimator = cv2.DISOpticalFlow_create(cv2.DISOPTICAL_FLOW_PRESET_FAST)  # type: ignore[attr-defined]
            gray = cv2.cvtColor(color, cv2.COLOR_RGB2GRAY)
            flows = [
                estimator.calc(gray, cv2.cvtColor(neighbor, cv2.COLOR_RGB2GRAY), None) / (neighbor_offset - offset)
                for neighbor_offset, neighbor in neighbors
            ]
            self.flow_cache[index] = np.mean(flows, 0) / color.shape[1]
        return Observation(self.edges, contrast, offset, self.flow_cache[index])


class CalibrationResult(NamedTuple):
    """A validated estimate, with its uncertainty."""

    estimate: CalibrationEstimate
    stddev: Array  # (8,): of each element of an increment
    fixed_mask: Array  # (8,): True for the parameters that are not observable
    is_improved: bool  # If False, `estimate` has the initial transform.
    displacement_px: float  # From the initial transform, at the working width
    significance: float  # On the held-out data, in standard deviations above chance


def calibrate_extrinsics(
    frames: Sequence[CalibrationFrame], initial: CalibrationEstimate, is_trusted: bool
) -> CalibrationResult:
    """Fit on part of the recording, validate on the rest, and then refine on all of it.

    Args:
        frames: The recording.
        initial: The center of the search.
        is_trusted: Whether `initial` is an existing calibration, which only a clearly better one replaces.

    Raises:
        InputError: If the recording has too few edges, or the fit does not align the held-out data.
    """
    edge_count = sum(len(frame.edges.axes) for frame in frames)
    if edge_count < MIN_EDGE_COUNT:
        raise InputError(
            f"calibration failed: the depth has too few edges ({edge_count} of {MIN_EDGE_COUNT} points), as in front "
            "of a flat wall. Record free-standing objects at several distances"
        )
    camera = frames[0].camera
    contrasts = [frame.create_observation(initial.time_offset_s, camera, False).contrast.mean() for frame in frames]
    if max(contrasts) < _MIN_CONTRAST or max(frame.colors[0][1].std() for frame in frames) < 3:
        raise InputError("calibration failed: the color images are black or uniform. Record in good light")
    # A flying pixel does not count as foreground, which erodes each object.
    initial = initial._replace(edge_dilation_rad=0.3 * frames[0].scale_factor / camera.fx)
    training, held_out = _split_frames(frames)
    candidates = _search_candidates(training, initial)

    validation = _create_fine_objective(held_out, candidates[-1].time_offset_s)
    held_out_scores = [validation.compute_score(candidate) for candidate in candidates]
    significance = max(validation.compute_significance(candidate) for candidate in candidates)
    objective = _create_fine_objective(frames, candidates[0].time_offset_s)
    if significance < MIN_SIGNIFICANCE and is_trusted:  # The fit may have overfitted a recording that was aligned.
        candidates = [candidates[0]._replace(transform=initial.transform)]
        candidates = [optimize_dilation(objective, candidates[0])]
        # One subset alone can match by chance, for example if its views are symmetric and the depth is mirrored.
        subsets = (validation, _create_fine_objective(training, candidates[0].time_offset_s))
        significance = min(subset.compute_significance(candidates[0]) for subset in subsets)
    if significance < MIN_SIGNIFICANCE:
        raise InputError(
            f"calibration failed: no transform within {100 * MAX_TRANSLATION_M:.0f} cm and {MAX_ROTATION_DEG:.0f} deg "
            f"aligns the held-out edges ({significance:.1f} standard deviations above chance, expected at least "
            f"{MIN_SIGNIFICANCE}). Check that depth and color show the same views, that neither is mirrored, and "
            "that the intrinsics are right"
        )

    free_mask = _find_observable_parameters(objective.compute_information(candidates[0]))
    fitted_mask = _exclude_translation(free_mask)
    best = optimize_cem(objective, candidates[0], fitted_mask, 2)
    if free_mask[TRANSLATION].any():
        translated = optimize_cem(objective, candidates[-1], free_mask, 3)
        # On the held-out data, the additional parameters cannot raise the score by overfitting.
        generalizes = len(candidates) > 1 and held_out_scores[-1] > _MIN_HELD_OUT_RATIO * held_out_scores[0]
        if not is_trusted or generalizes or _is_clearly_better(objective, translated, best):
            best, fitted_mask = translated, free_mask
    if free_mask[TIME_OFFSET]:  # The new offset may select other color images.
        objective = _create_fine_objective(frames, best.time_offset_s)
        best = optimize_cem(objective, best, fitted_mask, 3)
    best = optimize_cem(objective, best, fitted_mask, 1)
    if not free_mask[TIME_OFFSET]:
        best = best._replace(time_offset_s=initial.time_offset_s)

    unchanged = optimize_dilation(objective, best._replace(transform=initial.transform))
    unchanged = unchanged._replace(transform=initial.transform)
    beats_initial = max(held_out_scores) > _MIN_HELD_OUT_RATIO * validation.compute_score(unchanged)
    is_improved = not is_trusted or (beats_initial and _is_clearly_better(objective, best, unchanged))
    result = best if is_improved else unchanged
    stddev = _compute_stddev(objective.compute_information(result), free_mask)
    displacement = compute_reprojection_distance(frames[0].edges, initial.transform, result.transform, camera)
    return CalibrationResult(result, stddev, ~free_mask, is_improved, displacement, significance)


def _split_frames(frames: Sequence[CalibrationFrame]) -> tuple[list[CalibrationFrame], list[CalibrationFrame]]:
    """Return training and held-out data: every third view, or every third image tile if there are too few views."""
    views: list[Array] = []
    view_indices = []
    for frame in frames:  # Frames of a stationary camera are one view. They must not validate each other.
        tiles = np.unique(_compute_tile_keys(frame.edges, _TILE_RAD / 4) @ (1000, 1))
        overlaps = [len(np.intersect1d(tiles, view)) / max(len(np.union1d(tiles, view)), 1) for view in views]
        if max(overlaps, default=0) < 0.5:
            views.append(tiles)
            overlaps.append(1)
        view_indices.append(int(np.argmax(overlaps)))
    is_held_out = np.array(view_indices) % _HOLDOUT_INTERVAL == 1
    edge_counts = np.array([len(frame.edges.axes) for frame in frames])
    if len(views) >= _MIN_VIEW_COUNT and min(edge_counts @ is_held_out, edge_counts @ ~is_held_out) >= MIN_EDGE_COUNT:
        return list(compress(frames, ~is_held_out)), list(compress(frames, is_held_out))
    training: list[CalibrationFrame] = []
    held_out: list[CalibrationFrame] = []
    for frame in frames:
        in_held_out_tile = _compute_tile_keys(frame.edges, _TILE_RAD).sum(1) % _HOLDOUT_INTERVAL == 0
        for subset, mask in ((training, ~in_held_out_tile), (held_out, in_held_out_tile)):
            subset.append(replace(frame, edges=DepthEdges(*(array[..., mask] for array in frame.edges))))
    return training, held_out


def _compute_tile_keys(edges: DepthEdges, tile_size_rad: float) -> Array:
    """Return the (N, 2) column and row of the tile of the depth image that holds each edge."""
    return np.asarray((edges.points[:2] / edges.points[2] // tile_size_rad).T.astype(int))


def _create_fine_objective(frames: Sequence[CalibrationFrame], time_offset_s: float) -> EdgeAlignmentObjective:
    camera = frames[0].camera
    observations = [frame.create_observation(time_offset_s, camera) for frame in frames]
    return EdgeAlignmentObjective(observations, camera, max(1.2, frames[0].scale_factor / 2), 12_000)


def _search_candidates(frames: Sequence[CalibrationFrame], initial: CalibrationEstimate) -> list[CalibrationEstimate]:
    """Return the best estimate by rotation alone, and then the best with translation if that is observable."""
    camera = frames[0].camera.limit_width(WORKING_WIDTH // 2)
    initial = initial._replace(time_offset_s=_search_time_offset(frames, initial, camera))
    observations = [frame.create_observation(initial.time_offset_s, camera) for frame in frames]
    coarse = EdgeAlignmentObjective(observations, camera, 2, 800)
    medium = EdgeAlignmentObjective(observations, camera, 1.2, 2500)
    fine = _create_fine_objective(frames, initial.time_offset_s)

    def optimize_best(starts: Sequence[CalibrationEstimate], free_mask: Array) -> CalibrationEstimate:
        estimates = (optimize_cem(coarse, optimize_dilation(coarse, start), free_mask, 4) for start in starts)
        estimates = (optimize_cem(medium, estimate, free_mask, 2) for estimate in estimates)
        return optimize_cem(fine, max(estimates, key=medium.compute_score), free_mask, 2)

    eroded = initial._replace(edge_dilation_rad=-0.01)  # Stereo matching widens the foreground.
    starts = [start for center in (initial, eroded) for start in find_initial_estimates(coarse, center, False, 3)]
    free_mask = _find_observable_parameters(fine.compute_information(initial))
    rotated = optimize_best([initial, *starts], _exclude_translation(free_mask))
    free_mask = _find_observable_parameters(fine.compute_information(rotated))
    if not free_mask[TRANSLATION].any():
        return [rotated]
    starts = find_initial_estimates(coarse, initial, True, 10) if free_mask[3:5].all() else []
    return [rotated, optimize_best([rotated, *starts], free_mask)]


def _search_time_offset(frames: Sequence[CalibrationFrame], initial: CalibrationEstimate, camera: Camera) -> float:
    """Return the stamp offset of the color image that fits best, allowing any rotation for each."""
    stride = max(1, len(frames) // 5)

    def compute_score(offset: float) -> float:
        observations = [frame.create_observation(offset, camera, with_flow=False) for frame in frames[::stride]]
        objective = EdgeAlignmentObjective(observations, camera, 2, 600)
        score = objective.compute_score(find_initial_estimates(objective, initial, False, 1)[0])
        return score - 0.02 * min(abs(offset - initial.time_offset_s), 1)

    offsets = [offset for offset, _ in max((frame.colors for frame in frames), key=len)]
    return max(offsets, key=compute_score) if len(offsets) > 1 else initial.time_offset_s


def _exclude_translation(free_mask: Array) -> Array:
    mask = free_mask.copy()
    mask[TRANSLATION] = False
    return mask


def _compute_stddev(information: Array, free_mask: Array) -> Array:
    """Return the standard deviation of each free parameter while the others are fixed, and infinity for those."""
    stddev = np.full(PARAMETER_COUNT, np.inf)
    precision = (information + np.diag(_PRIOR_STDDEV**-2))[free_mask][:, free_mask]
    stddev[free_mask] = np.sqrt(np.diag(np.linalg.inv(precision)))
    return stddev


def _find_observable_parameters(information: Array) -> Array:
    """Fix the least certain parameter until the rest are observable. At one distance, that fixes the translation."""
    free_mask = np.ones(PARAMETER_COUNT, bool)
    priority = np.where(np.arange(PARAMETER_COUNT) >= 3, 10, 1)  # A rotation is fixed last.
    while free_mask.any():
        excess = np.where(free_mask, _compute_stddev(information, free_mask) / _MAX_STDDEV, 0)
        if excess.max() <= 1:
            break
        free_mask[(excess * priority * (excess > 1)).argmax()] = False
    if not free_mask[ROTATION].any():
        raise InputError(
            "calibration failed: no rotation axis is observable (standard deviation above 0.5 deg on each). "
            "Record free-standing objects across the whole field of view"
        )
    return free_mask


def _is_clearly_better(objective: EdgeAlignmentObjective, new: CalibrationEstimate, old: CalibrationEstimate) -> bool:
    gains = objective.compute_group_gains(new, old)
    is_significant = gains.sum() > _MIN_STANDARD_ERRORS * np.sqrt(np.square(gains - gains.mean()).sum())
    min_ratio = 1 + (_MIN_SCORE_RATIO - 1) / len(objective.observations) ** 0.5
    return bool(is_significant) and objective.compute_score(new) > min_ratio * objective.compute_score(old)
