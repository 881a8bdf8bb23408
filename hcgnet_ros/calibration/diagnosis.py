"""Finds the calibration error that explains a misaligned frame. Only an alternative that fits is evidence of one."""

import math
from collections.abc import Iterator
from enum import Enum
from typing import NamedTuple

import numpy as np

from hcgnet_ros.calibration.edges import (
    DepthEdges,
    EdgePair,
    ProjectedEdges,
    compute_reprojection_distance,
    create_rotation_grid,
    project_edges,
)
from hcgnet_ros.geometry.camera import Rig, Transform, get_camera_rays
from hcgnet_ros.utils.types import Array, DepthImage

_OPTICAL_TO_BODY = Transform.from_quaternion((0, 0, 0), (-0.5, 0.5, -0.5, 0.5))
_MAX_ROTATION_DEG = 14
_SCALES = np.geomspace(0.55, 1.8, 48)
_SEARCH_EDGE_COUNT = 250
_SCORE_EDGE_COUNT = 1000
# The least score, and the least fraction of the edges in matching groups. A shift needs more, since shadows imitate it.
_THRESHOLDS = (0.125, 0.6)
_SHIFT_THRESHOLDS = (0.17, 0.8)
_MIN_SCORE_RATIO = 2.2  # Against the given calibration
_MIN_AXIS_FRACTION = 0.12
_SEARCH_PENALTY = 0.8  # The best of many candidates scores higher by chance than a single hypothesis.


class Cause(Enum):
    """A calibration error. The value is the advice for the user."""

    INVERTED = "The transform is inverted: it must take points from the depth frame into the color frame"
    BODY_AXES = "The transform has body axes (x forward) instead of optical axes (z forward): use the optical frames"
    INTRINSICS = (
        "The depth intrinsics do not match the image. Depth that the driver has aligned needs the color camera_info "
        "(depth_info_topic); unregistered depth needs its own intrinsics and transform (calibration)"
    )
    EXTRINSICS = "Check depth_to_color or TF, or run `hcgnet calibrate`"


class Diagnosis(NamedTuple):
    """The calibration error that best explains one frame, and the misalignment that it causes."""

    cause: Cause
    displacement_px: float  # Median, in the thumbnail
    shift_px: Array  # (2,): the mean displacement along x and y
    score: float


class LocalFit(NamedTuple):
    """The best small rotation around a candidate calibration."""

    score: float  # Mean edge presence
    rotation: Array


def fit_locally(edges: ProjectedEdges, pair: EdgePair, radius_px: float, step_px: float = 1) -> LocalFit:
    """Return the best rotation among those that displace `edges` by up to about `radius_px`."""
    radius_deg = math.degrees(radius_px / pair.camera.fx)
    rotations = create_rotation_grid(radius_deg, step_px / pair.camera.fx, radius_deg)
    scores = pair.presence.sample(edges.subsample(_SEARCH_EDGE_COUNT), rotations).mean(1)
    # Rotations along a straight edge score alike. The smallest one must win.
    rotation = rotations[(scores - 0.3 * np.linalg.norm(rotations, axis=1)).argmax()]
    return LocalFit(float(pair.presence.sample(edges.subsample(_SCORE_EDGE_COUNT), rotation[None]).mean()), rotation)


def diagnose_misalignment(pair: EdgePair, transform: Transform, initial_score: float) -> Diagnosis | None:
    """Return the error whose correction aligns the edges clearly better in most of the image, if there is one.

    Args:
        pair: The edges of the frame.
        transform: The depth-to-color transform in use.
        initial_score: The score of `fit_locally` with that transform.
    """
    camera = pair.camera
    initial_edges = project_edges(pair.edges, transform, camera, 0.4 * camera.width).subsample(2 * _SCORE_EDGE_COUNT)
    diagnoses = []
    for cause, corrected in _generate_transform_hypotheses(transform):
        if score := _verify_hypothesis(project_edges(pair.edges, corrected, camera), pair, initial_score, cause):
            displacement = compute_reprojection_distance(pair.edges, transform, corrected, camera)
            diagnoses.append(Diagnosis(cause, displacement, np.zeros(2), score))
    for cause, displaced in _search_image_hypotheses(initial_edges, pair):
        is_visible = ((displaced.pixels >= 0) & (displaced.pixels < [[camera.width], [camera.height]])).all(0)
        if score := _verify_hypothesis(displaced.select(is_visible), pair, initial_score, cause):
            shifts = (displaced.pixels - initial_edges.pixels)[:, is_visible]
            displacement = float(np.median(np.hypot(*shifts)))
            diagnoses.append(Diagnosis(cause, displacement, shifts.mean(1), _SEARCH_PENALTY * score))
    return max(diagnoses, key=lambda diagnosis: diagnosis.score, default=None)


def diagnose_empty_output(depth: DepthImage, rig: Rig) -> str:
    """Return why valid `depth` projects outside the color image, or an empty string if it does not."""
    stride = math.ceil(max(depth.shape) / 40)
    points = (get_camera_rays(rig.depth)[:, ::stride, ::stride] * depth[::stride, ::stride]).reshape(3, -1)
    points = points[:, np.isfinite(points[2]) & (points[2] > 0)]
    samples = DepthEdges(points, *np.zeros((2, points.shape[1]), int))

    def compute_visible_fraction(transform: Transform) -> float:
        return project_edges(samples, transform, rig.color).size / max(points.shape[1], 1)

    if compute_visible_fraction(rig.depth_to_color) > 0.1:
        return ""
    hypotheses = _generate_transform_hypotheses(rig.depth_to_color)
    causes = (cause for cause, corrected in hypotheses if compute_visible_fraction(corrected) > 0.25)
    return f"the depth projects outside the color image. {next(causes, Cause.EXTRINSICS).value}"


def _generate_transform_hypotheses(transform: Transform) -> Iterator[tuple[Cause, Transform]]:
    """Yield each common error with the transform that corrects it."""
    yield Cause.INVERTED, transform.inverse()
    for axes in (_OPTICAL_TO_BODY, _OPTICAL_TO_BODY.inverse()):
        for corrected in (axes.inverse() @ transform @ axes, transform @ axes, axes @ transform):
            yield Cause.BODY_AXES, corrected


def _search_image_hypotheses(edges: ProjectedEdges, pair: EdgePair) -> Iterator[tuple[Cause, ProjectedEdges]]:
    """Yield `edges` after the best rotation, after the best sideways translation, and after the best scaling."""
    if not edges.size:
        return
    camera = pair.camera

    def displace_by_best(basis: ProjectedEdges, increments: Array) -> ProjectedEdges:
        scores = pair.presence.sample(basis.subsample(_SEARCH_EDGE_COUNT), increments).mean(1)
        displaced = edges._replace(pixels=basis.displace(increments[scores.argmax()]).pixels)
        return displaced.displace(fit_locally(displaced, pair, 4, 1.5).rotation)

    yield Cause.EXTRINSICS, displace_by_best(edges, create_rotation_grid(3.5, 2.5 / camera.fx, 3))
    rotations = create_rotation_grid(_MAX_ROTATION_DEG, 3 / camera.fx)
    yield Cause.EXTRINSICS, displace_by_best(edges, rotations)
    translations = rotations * camera.fx / np.quantile(edges.jacobian[0, 3], 0.8)
    yield Cause.EXTRINSICS, displace_by_best(edges, np.hstack([0 * rotations, translations]))

    radial = (edges.pixels - [[camera.cx], [camera.cy]]).astype(np.float32)
    scalable = edges._replace(jacobian=np.concatenate([edges.jacobian[:, :2], radial[:, None]], 1))
    tilts = create_rotation_grid(math.degrees(12 / camera.fx), 3 / camera.fx)
    scales = _SCALES[np.abs(_SCALES - 1) > 0.04]
    increments = (tilts + np.outer(scales - 1, (0, 0, 1))[:, None]).reshape(-1, 3)
    yield Cause.INTRINSICS, displace_by_best(scalable, increments)


def _verify_hypothesis(edges: ProjectedEdges, pair: EdgePair, initial_score: float, cause: Cause) -> float:
    """Return the score of `edges`, or 0 unless they fit much better than `initial_score` across the image."""
    # Parallel edges, such as those of a railing, match any pattern with the same pitch.
    if not edges.is_spread(pair.camera) or min(edges.axes.mean(), 1 - edges.axes.mean()) < _MIN_AXIS_FRACTION:
        return 0.0
    edges = edges.subsample(_SCORE_EDGE_COUNT)
    fit = fit_locally(edges, pair, pair.tolerance_px)
    min_score, min_matched_fraction = _SHIFT_THRESHOLDS if cause is Cause.EXTRINSICS else _THRESHOLDS
    if fit.score < max(min_score, _MIN_SCORE_RATIO * initial_score):
        return 0.0
    values = pair.presence.sample(edges, fit.rotation[None])[0]
    # One object, or one side of each object, can match a shadow or a pattern. A calibration error displaces all.
    for groups in (edges.compute_regions(pair.camera), 2 * edges.axes + (edges.signs > 0)):
        group_scores = np.bincount(groups, values) / np.bincount(groups).clip(1)
        if np.mean(group_scores[groups] > fit.score / 3) < min_matched_fraction:
            return 0.0
    return fit.score
