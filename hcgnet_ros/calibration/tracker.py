"""Follows the frames of one rig: camera motion, the correction for the time offset, and the alignment status."""

import math
from collections import deque
from typing import NamedTuple

import cv2
import numpy as np

from hcgnet_ros.calibration.camera_motion import CameraMotion, estimate_camera_motion
from hcgnet_ros.calibration.edges import (
    DepthEdges,
    EdgePair,
    ProjectedEdges,
    apply_increment,
    extract_edge_pair,
    project_edges,
)
from hcgnet_ros.calibration.monitor import AlignmentMonitor
from hcgnet_ros.calibration.time_offset import (
    MAX_CORRECTION_DEG,
    MAX_TIME_OFFSET_S,
    TimeOffsetEstimator,
    has_static_edges,
)
from hcgnet_ros.geometry.camera import Rig, Transform
from hcgnet_ros.geometry.rectification import ColorImage, create_thumbnail
from hcgnet_ros.utils.types import Array, DepthImage, RgbImage

_THUMBNAIL_WIDTH = 320
_MAX_MOTION_INTERVAL_S = 0.45  # Over a longer interval, the mean velocity says little about the current one.
_STAMP_JITTER_S = 0.013
_UNSTAMPED_INTERVAL_S = 0.5
_SETTLING_FRAME_COUNT = 30  # After this many moving frames without an offset, only every fifth is examined.


class AlignmentResult(NamedTuple):
    """The alignment of one frame."""

    offset: float = math.nan  # The misalignment of the input in widths of the color image, or NaN if it is unknown
    correction: Array | None = None  # The rotation vector to apply to the registered depth
    warning: str = ""
    motion: CameraMotion | None = None  # Since the previous frame, if that is recent
    thumbnail: RgbImage | None = None


class AlignmentTracker:
    """The state of one stream.

    Args:
        rig: The calibration of all its frames.
        correct_rotation: Whether to compute corrections. The monitor runs in either case.
    """

    def __init__(self, rig: Rig, correct_rotation: bool) -> None:
        self._rig = rig
        self._correct_rotation = correct_rotation
        self._estimator = TimeOffsetEstimator()
        self._monitor = AlignmentMonitor()
        self._frame_count = 0
        self._stamp_ns: int | None = None
        self._thumbnail: RgbImage | None = None
        self._edges: ProjectedEdges | None = None
        self._intervals_s: deque[float] = deque(maxlen=12)

    def accepts_frame(self, rig: Rig, stamp_ns: int | None) -> bool:
        """Return whether a frame continues this stream: the same rig, and a later stamp or again none."""
        if stamp_ns is None or self._stamp_ns is None:
            return rig == self._rig and stamp_ns == self._stamp_ns
        return rig == self._rig and stamp_ns > self._stamp_ns

    def process_frame(self, color_image: ColorImage, depth: DepthImage, stamp_ns: int | None) -> AlignmentResult:
        """Examine the next frame.

        Args:
            color_image: The color image as the camera delivers it.
            depth: The native depth image, in meters along z.
            stamp_ns: The color stamp. Frames without one are independent views, and are never corrected.
        """
        rig = self._rig
        color, camera = create_thumbnail(color_image, rig.color, _THUMBNAIL_WIDTH)
        self._frame_count += 1
        motion, interval_s = None, math.inf
        if stamp_ns is not None and self._stamp_ns is not None and self._thumbnail is not None:
            interval_s = self._smooth_interval((stamp_ns - self._stamp_ns) / 1e9)
            motion = estimate_camera_motion(self._thumbnail, color, camera, depth, rig)
        self._stamp_ns, self._thumbnail = stamp_ns, color.copy()  # The caller may reuse its buffer.
        is_recent = interval_s <= _MAX_MOTION_INTERVAL_S
        velocity = motion.twist / interval_s if motion and is_recent else np.zeros(6)

        pair, correction, corrected_px = None, None, 0.0
        previous_edges, self._edges = self._edges, None
        is_settled = self._estimator.frame_count >= _SETTLING_FRAME_COUNT and not self._estimator.offset_s
        if motion and self._correct_rotation and velocity.any() and not (is_settled and self._frame_count % 5):
            pair = extract_edge_pair(color, camera, depth, rig.depth)
            edges = self._edges = project_edges(pair.edges, rig.depth_to_color, camera)
            if not (previous_edges and has_static_edges(edges, previous_edges, motion.twist, pair)):
                if edges.is_spread(camera):
                    self._estimator.update(edges, pair.presence, velocity)
                if previous_edges:
                    correction = self._estimator.compute_correction(edges, pair.presence, velocity)
            corrected_px = 0.0 if correction is None else edges.compute_displacement(correction)

        time_s = self._frame_count * _UNSTAMPED_INTERVAL_S if stamp_ns is None else stamp_ns / 1e9
        if self._monitor.is_due(time_s):
            pair = pair or extract_edge_pair(color, camera, depth, rig.depth)
            transform = rig.depth_to_color if correction is None else apply_increment(rig.depth_to_color, correction)
            is_stream, motion_error_deg = stamp_ns is not None, 0.0
            if velocity.any():
                motion_error_deg = math.degrees(float(np.linalg.norm(velocity)) * MAX_TIME_OFFSET_S)
            elif motion and motion.is_stationary:
                pair = _remove_moving_edges(pair, transform, motion.changed)
            elif is_stream:
                motion_error_deg = MAX_CORRECTION_DEG
            self._monitor.check_frame(pair, transform, time_s, motion_error_deg, needs_confirmation=is_stream)

        offset, cause = self._monitor.status
        warning = f"depth is {offset * rig.color.width:.0f} px from its color image. {cause.value}" if cause else ""
        offset = corrected_px / camera.width or offset
        return AlignmentResult(offset, correction, warning, motion if is_recent else None, color)

    def _smooth_interval(self, interval_s: float) -> float:
        """Return the mean of the recent intervals that differ from this one only by the jitter of the stamps."""
        self._intervals_s.append(interval_s)
        tolerance = min(_STAMP_JITTER_S, 0.45 * interval_s)
        return float(np.mean([other for other in self._intervals_s if abs(other - interval_s) <= tolerance]))


def _remove_moving_edges(pair: EdgePair, transform: Transform, changed: Array) -> EdgePair:
    """Drop the depth edges near changed pixels. A moving object is displaced between the two exposures."""
    camera = pair.camera
    size = 2 * round(camera.fx * math.radians(MAX_CORRECTION_DEG)) + 1
    is_moving = np.pad(cv2.dilate(changed, np.ones((size, size), np.uint8)), 1) > 0
    x, y, z = transform.matrix[:3, :3] @ pair.edges.points + transform.matrix[:3, 3:]
    columns = (x / z.clip(1e-3) * camera.fx + camera.cx + 1.5).clip(0, camera.width + 1).astype(int)
    rows = (y / z.clip(1e-3) * camera.fy + camera.cy + 1.5).clip(0, camera.height + 1).astype(int)
    is_static = ~is_moving[rows, columns]
    return pair._replace(edges=DepthEdges(*(array[..., is_static] for array in pair.edges)))
