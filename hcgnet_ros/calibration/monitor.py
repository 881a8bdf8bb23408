"""Reports a constant misalignment between depth and color. It never changes the output."""

import math
from collections import deque
from typing import NamedTuple

import numpy as np

from hcgnet_ros.calibration.diagnosis import Cause, Diagnosis, diagnose_misalignment, fit_locally
from hcgnet_ros.calibration.edges import MIN_EDGE_COUNT, EdgePair, ProjectedEdges, project_edges
from hcgnet_ros.geometry.camera import Camera, Transform
from hcgnet_ros.utils.types import Array

_CHECK_PERIOD_S = 0.5
_DIAGNOSIS_PERIOD_S = 2.0
_MIN_ALIGNED_SCORE = 0.12
_CERTAIN_SCORE = 0.25  # No alternative is searched for above it.
_GROSS_ERROR_DEG = 3.5
_MIN_VIEW_COUNT = 3
_MAX_VIEW_OVERLAP = 0.4  # Intersection over union of the cells with depth edges
_VIEW_CELL_PX = 10


class AlignmentStatus(NamedTuple):
    """The monitor's current result."""

    offset: float = math.nan  # The misalignment in widths of the color image, or NaN if it is unknown
    cause: Cause | None = None  # Set if the user must be warned


class _View(NamedTuple):
    cells: Array  # True where the view has depth edges
    diagnosis: Diagnosis


class AlignmentMonitor:
    """Checks frames of one rig at intervals.

    A gross error is reported from one view. A small one could be a shadow or a moving object, so it is reported only
    after several different views have shown the same error.
    """

    def __init__(self) -> None:
        self.status = AlignmentStatus()
        self._next_check_s = -math.inf
        self._next_diagnosis_s = -math.inf
        self._previous_cause: Cause | None = None
        self._views: deque[_View] = deque(maxlen=2 * _MIN_VIEW_COUNT)

    def is_due(self, time_s: float) -> bool:
        """Return whether `check_frame` should be called for a frame at this time."""
        return time_s >= self._next_check_s

    def check_frame(
        self, pair: EdgePair, transform: Transform, time_s: float, motion_error_deg: float, needs_confirmation: bool
    ) -> None:
        """Update `status`.

        Args:
            pair: The frame's edges, without those of moving objects.
            transform: The depth-to-color transform, including any correction for motion.
            time_s: The time of the frame.
            motion_error_deg: The largest misalignment that the camera's motion could explain.
            needs_confirmation: Whether a gross error must also be found in the next frame, as in a stream.
        """
        camera = pair.camera
        self._next_check_s = time_s + _CHECK_PERIOD_S
        edges = project_edges(pair.edges, transform, camera)
        fit = fit_locally(edges, pair, pair.tolerance_px) if edges.size >= MIN_EDGE_COUNT else None
        score = fit.score if fit else 0.0
        diagnosis = None
        if score < _CERTAIN_SCORE:
            if time_s < self._next_diagnosis_s:
                return
            self._next_diagnosis_s = time_s + _DIAGNOSIS_PERIOD_S
            diagnosis = diagnose_misalignment(pair, transform, score)
        previous_cause, self._previous_cause = self._previous_cause, diagnosis.cause if diagnosis else None
        if diagnosis is None:
            if fit and score > _MIN_ALIGNED_SCORE:
                self._views.clear()
                self.status = AlignmentStatus(edges.compute_displacement(fit.rotation) / camera.width)
            elif not self.status.cause:  # A warning stays until a frame is aligned.
                self.status = AlignmentStatus()
            return

        min_gross_deg = motion_error_deg + (_GROSS_ERROR_DEG if diagnosis.cause is Cause.EXTRINSICS else 0)
        is_gross = math.degrees(diagnosis.displacement_px / camera.fx) > min_gross_deg
        is_confirmed = previous_cause is diagnosis.cause or not needs_confirmation
        if previous_cause is None:
            self._next_check_s = self._next_diagnosis_s = time_s
        is_reported = self._count_views(edges, diagnosis, camera) >= _MIN_VIEW_COUNT or (is_gross and is_confirmed)
        cause = diagnosis.cause if is_reported else self.status.cause
        if cause is None:
            self._next_diagnosis_s = time_s  # Look for further views at each check.
        self.status = AlignmentStatus(diagnosis.displacement_px / camera.width, cause)

    def _count_views(self, edges: ProjectedEdges, diagnosis: Diagnosis, camera: Camera) -> int:
        """Store the view if it is new. Return the number of stored views that show the same error."""
        cells = np.zeros((camera.height // _VIEW_CELL_PX + 1, camera.width // _VIEW_CELL_PX + 1), bool)
        cells[tuple((edges.pixels[::-1] // _VIEW_CELL_PX).astype(int))] = True
        if all((cells & view.cells).sum() < _MAX_VIEW_OVERLAP * (cells | view.cells).sum() for view in self._views):
            self._views.append(_View(cells, diagnosis))
        return sum(
            view.diagnosis.cause is diagnosis.cause
            and math.dist(view.diagnosis.shift_px, diagnosis.shift_px) < diagnosis.displacement_px / 2
            for view in self._views
        )
