"""Interprets CameraInfo, and finds the one that belongs to an image.

K and D describe the raw image, and P the rectified image. R rotates points from the raw camera into the rectified one.
"""

from collections import deque
from collections.abc import Callable

import numpy as np

from hcgnet_ros.geometry.camera import Camera, Transform
from hcgnet_ros.messages.fields import Message, get_stamp_ns
from hcgnet_ros.utils.errors import InputError
from hcgnet_ros.utils.types import Array

_BUFFER_LENGTH = 256  # An image may arrive seconds after its CameraInfo.
_MIN_CONSECUTIVE_MATCHES = 2


def _get_array(info: Message, name: str) -> Array:
    return np.asarray(getattr(info, name if hasattr(info, name) else name.upper()), float)  # ROS 1 has K, D, R and P.


def _get_projection_intrinsics(info: Message) -> Array:
    """Return the left 3x3 of P as nine values, or K if P is unset."""
    projection = _get_array(info, "p")
    return projection.reshape(3, 4)[:, :3].ravel() if projection[0] > 1 else _get_array(info, "k")


def _has_placeholder_k(info: Message) -> bool:
    """Return whether K is zero or the identity, while P is set."""
    return bool(_get_array(info, "k")[0] <= 1 < _get_array(info, "p")[0])


def has_distortion(info: Message) -> bool:
    """Return whether any coefficient of D is nonzero."""
    return bool(_get_array(info, "d").any())


def has_distinct_projection(info: Message) -> bool:
    """Return whether the intrinsics in P differ from K."""
    return not np.allclose(_get_array(info, "k"), _get_projection_intrinsics(info), rtol=0, atol=0.02)


def get_rectification_rotation(info: Message) -> Transform:
    """Return R. Drivers that do not rectify may leave it unset, so a matrix that is no rotation gives the identity."""
    rotation = _get_array(info, "r")
    if _has_placeholder_k(info) or np.abs(rotation - np.eye(3).ravel()).max() < 1e-6:
        return Transform()
    try:
        return Transform(rotation=tuple(rotation.tolist()))
    except InputError:
        return Transform()


def get_stereo_translation(info: Message) -> Array:
    """Return the (3,) meters that P's Tx and Ty add to a point of the stereo pair's first camera."""
    projection = _get_array(info, "p").reshape(3, 4)
    if not (np.isfinite(projection).all() and projection[0, 0] > 1 and projection[1, 1] > 1):
        return np.zeros(3)
    return np.array([projection[0, 3] / projection[0, 0], projection[1, 3] / projection[1, 1], 0])


def is_same_calibration(first: Message, second: Message) -> bool:
    """Return whether two CameraInfo messages are equal but for their headers."""
    layouts = [(info.width, info.height, info.binning_x, info.binning_y, info.roi) for info in (first, second)]
    return layouts[0] == layouts[1] and all(
        np.array_equal(_get_array(first, name), _get_array(second, name)) for name in "kdp"
    )


def format_intrinsics_id(info: Message) -> str:
    """Return text that distinguishes two cameras of one model. It is empty for an uncalibrated camera."""
    k = _get_array(info, "k")
    return f"fx {k[0]:g}, cx {k[2]:g}" if k[0] > 0 else ""


def decode_camera(
    info: Message, shape: tuple[int, ...], is_rectified: bool, warn: Callable[[str], None] = lambda _: None
) -> Camera:
    """Return the intrinsics of an image, with ROI, binning and resizing applied.

    Args:
        info: The image's CameraInfo.
        shape: The image's height and width.
        is_rectified: Use P, and not K and D. P is also used if K is a placeholder.
        warn: Receives a warning if the principal point is far from the center.
    """
    if is_rectified or _has_placeholder_k(info):
        matrix, distortion = _get_projection_intrinsics(info).tolist(), []
    else:
        matrix, distortion = _get_array(info, "k").tolist(), _get_array(info, "d").tolist()
    camera = Camera.from_ros(info.width, info.height, matrix, distortion, info.distortion_model)
    if warning := camera.get_principal_point_warning():
        warn(warning)
    roi = info.roi
    if roi.width and roi.height:
        camera = camera.crop(roi.x_offset, roi.y_offset, roi.width, roi.height)
    height, width = shape[:2]
    binning_x, binning_y = max(info.binning_x, 1), max(info.binning_y, 1)
    if (camera.height // binning_y, camera.width // binning_x) == (height, width):
        return camera.crop(0, 0, width * binning_x, height * binning_y).resize(width, height)
    return camera.rescale_to_image(shape)


class CameraInfoBuffer:
    """Recent CameraInfo messages of one stream, so that an image gets its own even while the resolution changes.

    A stream is synchronized if its driver sends a CameraInfo with the stamp of each image. Others latch one, or
    publish it at a rate of its own.
    """

    def __init__(self) -> None:
        self._entries: deque[tuple[int, Message]] = deque(maxlen=_BUFFER_LENGTH)  # With their stamps, oldest first.
        self._unmatched_stamps: deque[int] = deque(maxlen=_BUFFER_LENGTH)  # Of images used without their CameraInfo.
        self._consecutive_matches = 0
        self._last_matched_info: Message | None = None
        self._last_matched_width = 0

    def __bool__(self) -> bool:
        return bool(self._entries)

    def add_info(self, info: Message) -> None:
        """Store `info`. A stamp that goes backward, as when a bag loops, clears the buffer."""
        stamp_ns = get_stamp_ns(info)
        if self._entries and stamp_ns < self._entries[-1][0]:
            self._entries.clear()
        self._entries.append((stamp_ns, info))
        if stamp_ns in self._unmatched_stamps:
            self._record_match(stamp_ns)

    def is_info_pending(self, stamp_ns: int) -> bool:
        """Return whether a CameraInfo with `stamp_ns` is expected to arrive yet."""
        return self._is_synchronized(stamp_ns) and not self._entries[0][0] <= stamp_ns <= self._entries[-1][0]

    def peek_info(self, image: Message) -> Message | None:
        """Like `match_info`, without changing state. Return None until the CameraInfo of a new size has arrived."""
        if not self._entries:
            return None
        stamp_ns = get_stamp_ns(image)
        info_stamp_ns, info = self._entries[self._find_index(stamp_ns)]
        is_new_size = getattr(image, "width", 0) not in (0, info.width, self._last_matched_width)
        return None if is_new_size and info_stamp_ns != stamp_ns and self._is_synchronized(stamp_ns) else info

    def match_info(self, image: Message) -> Message:
        """Return the last CameraInfo that is not newer than `image`, or the last of all if each is newer.

        Raises:
            InputError: The image's own CameraInfo is missing, and the calibration may have changed.
        """
        stamp_ns = get_stamp_ns(image)
        width = getattr(image, "width", 0)
        index = self._find_index(stamp_ns)
        info_stamp_ns, info = self._entries[index]
        if info_stamp_ns == stamp_ns:
            self._unmatched_stamps.append(stamp_ns)
            self._record_match(stamp_ns)
            is_synchronized = self._is_synchronized(stamp_ns)
            self._last_matched_info = info if is_synchronized else None
            self._last_matched_width = width if is_synchronized else 0
        elif info is self._last_matched_info and width != self._last_matched_width:
            raise InputError("the image size changed, and its CameraInfo has stopped")
        elif not self._is_synchronized(stamp_ns) or self.is_info_pending(stamp_ns):
            self._consecutive_matches = min(self._consecutive_matches, _MIN_CONSECUTIVE_MATCHES - 1)
            self._unmatched_stamps.append(stamp_ns)
        elif not is_same_calibration(info, self._entries[index + 1][1]):
            raise InputError("an image's CameraInfo was lost just as the calibration changed")
        return info

    def _find_index(self, stamp_ns: int) -> int:
        indices = reversed(range(len(self._entries)))
        return next((index for index in indices if self._entries[index][0] <= stamp_ns), -1)

    def _record_match(self, stamp_ns: int) -> None:
        while self._unmatched_stamps.popleft() != stamp_ns:  # An earlier image never got its CameraInfo.
            self._consecutive_matches = 0
        self._consecutive_matches += 1

    def _is_synchronized(self, stamp_ns: int) -> bool:
        return bool(stamp_ns) and self._consecutive_matches >= _MIN_CONSECUTIVE_MATCHES
