"""Assembles frames from a camera's images, CameraInfo and TF. Parameters override messages, with a warning."""

from collections import Counter, defaultdict, deque
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from hcgnet_ros.geometry.camera import Camera, Transform
from hcgnet_ros.io.calibration import read_calibration
from hcgnet_ros.messages.camera_info import CameraInfoBuffer, format_intrinsics_id
from hcgnet_ros.messages.fields import NS_PER_S, Message, get_stamp_ns
from hcgnet_ros.messages.frames import CameraMessages, RgbdMessages
from hcgnet_ros.messages.matching import MAX_LAG_NS, ApproximateTimeMatcher, ImagePair, StampedMessage
from hcgnet_ros.messages.topics import (
    CAMERA_INFO_INPUTS,
    COLOR_IMAGE,
    COLOR_INFO,
    DEPTH_IMAGE,
    DEPTH_INFO,
    IMAGE_INPUTS,
    TF_STATIC_TOPIC,
    TF_TOPIC,
    normalize_frame_id,
)
from hcgnet_ros.messages.transforms import NEGLIGIBLE_CHANGE, TransformBuffer, TransformUnavailableError
from hcgnet_ros.parameters.declarations import Settings
from hcgnet_ros.utils.errors import InputError, WarnOnce

_MAX_WAITING_PAIRS = 5
_MAX_WAIT_NS = NS_PER_S  # A CameraInfo that arrives later may belong to another resolution.
_LAG_WARNING_NS = NS_PER_S // 2
_DUPLICATE_WINDOW_NS = 2 * NS_PER_S
_FRAME_ID_SETTLING_NS = NS_PER_S // 4


class DuplicatePublisherDetector:
    """Detects two cameras on one topic. One may change its frame id or restart its sequence, but only two alternate."""

    def __init__(self) -> None:
        self._identity_changes: dict[str, deque[tuple[int, str]]] = defaultdict(lambda: deque(maxlen=8))
        self._sequence_numbers: dict[str, int] = {}
        self._last_regression_ns: dict[str, int] = {}
        self._error = ""
        self._error_ns = 0

    def record_identity(self, topic: str, identity: str, now_ns: int, max_changes: int = 2) -> None:
        """Record a frame id or an intrinsics id. A return to an earlier one after `max_changes` is an error."""
        changes = self._identity_changes[topic]
        if changes and changes[-1][1] == identity:
            return
        changes.append((now_ns, identity))
        recent = [name for time_ns, name in changes if now_ns - time_ns < _DUPLICATE_WINDOW_NS]
        if len(recent) > max_changes and identity in recent[:-1]:
            self._set_error(f"{topic}: {' and '.join(sorted(set(map(repr, recent))))}", now_ns)

    def record_sequence_number(self, topic: str, number: int, now_ns: int) -> None:
        """Record the publication sequence number of the middleware. Two regressions in a row are an error."""
        if number <= self._sequence_numbers.get(topic, -1):
            if topic in self._last_regression_ns and now_ns - self._last_regression_ns[topic] < _DUPLICATE_WINDOW_NS:
                self._set_error(topic, now_ns)
            self._last_regression_ns[topic] = now_ns
        self._sequence_numbers[topic] = number

    def has_new_identity(self, topic: str, now_ns: int) -> bool:
        """Return whether the identity changed so recently that this may be a second camera's first image."""
        changes = self._identity_changes[topic]
        return len(changes) > 1 and now_ns - changes[-1][0] < _FRAME_ID_SETTLING_NS

    def get_error(self, now_ns: int) -> str:
        """Return the current error message, or an empty string."""
        return self._error if now_ns - self._error_ns < _DUPLICATE_WINDOW_NS else ""

    def _set_error(self, description: str, now_ns: int) -> None:
        self._error = f"two cameras publish on {description}. Give each its own namespace"
        self._error_ns = now_ns


class RgbdSynchronizer:
    """Takes messages in order of arrival, and returns each frame once its CameraInfo and its transform are known.

    Attributes:
        topics: The resolved topic of each of IMAGE_INPUTS and CAMERA_INFO_INPUTS.
        pair_count: The number of image pairs matched so far.
        skew_ns: Depth stamp minus color stamp, of the last frame.
        last_error: Why the last pair gave no frame, or an empty string.
        needs_tf: Whether /tf_static fails to connect the two frames, so that /tf must be passed in too.
    """

    def __init__(self, topics: Mapping[str, str], settings: Settings) -> None:
        self.topics = dict(topics)
        self.matcher = ApproximateTimeMatcher()
        self.duplicates = DuplicatePublisherDetector()
        self.pair_count = 0
        self.skew_ns = 0
        self.last_error = ""
        self.needs_tf = False
        self._image_counts: Counter[str] = Counter()
        self._infos = {name: CameraInfoBuffer() for name in CAMERA_INFO_INPUTS}
        self._static_transforms = TransformBuffer()
        self._all_transforms = TransformBuffer()
        self._last_transform = Transform()
        self._waiting_pairs: deque[ImagePair] = deque()
        self._warn = WarnOnce()
        self._calibration: tuple[Camera | None, Camera | None, Transform | None] = None, None, None
        self.settings = settings
        self.apply_settings(settings, reload_calibration=True)

    @property
    def unpaired_count(self) -> int:
        """The number of images of the slower stream that have no match."""
        return min(self._image_counts[name] for name in IMAGE_INPUTS) - self.pair_count

    def apply_settings(self, settings: Settings, reload_calibration: bool = False) -> None:
        """Use `settings` from now on. The calibration directory is read if its path changed, or on request.

        Raises:
            InputError: The calibration cannot be read. Nothing has changed then.
        """
        if reload_calibration or settings.calibration != self.settings.calibration:
            directory = Path(settings.calibration).expanduser()
            self._calibration = read_calibration(directory) if settings.calibration else (None, None, None)
        color, depth, transform = self._calibration
        if settings.depth_to_color:
            if transform:
                self._warn("depth_to_color is set, so the calibration's transform is ignored")
            transform = Transform.from_quaternion(settings.depth_to_color[:3], settings.depth_to_color[3:])
        elif color and not depth and not transform:
            self._warn("calibration holds only color.yaml, so the depth is taken as registered, with those intrinsics")
            depth = color
            transform = Transform()
        self.settings = settings
        self._intrinsics_overrides = {COLOR_INFO: color, DEPTH_INFO: depth}
        self._transform_override = transform
        self.matcher.tolerance_ns = round(settings.sync_tolerance * NS_PER_S)
        self.matcher.depth_offset_ns = round(settings.time_offset * NS_PER_S)

    def add_message(self, name: str, message: Message, arrival_ns: int) -> list[RgbdMessages]:
        """Take a message, and return the frames that are now complete.

        Args:
            name: One of IMAGE_INPUTS, CAMERA_INFO_INPUTS, TF_TOPIC and TF_STATIC_TOPIC.
            message: The message.
            arrival_ns: Its arrival time, on any one clock.
        """
        if name in IMAGE_INPUTS:
            self._image_counts[name] += 1
            if frame_id := normalize_frame_id(message.header.frame_id):
                self.duplicates.record_identity(self.topics[name], frame_id, arrival_ns)
            image = StampedMessage(get_stamp_ns(message), arrival_ns, message)
            self._queue_pairs(self.matcher.add_image(image, is_depth=name == DEPTH_IMAGE))
        elif name in CAMERA_INFO_INPUTS:
            self._infos[name].add_info(message)
            is_topic_shared = self.topics[COLOR_INFO] == self.topics[DEPTH_INFO]
            if self._intrinsics_overrides[name]:
                self._warn(f"calibration is set, so the intrinsics on {self.topics[name]} are ignored")
            elif not is_topic_shared and (intrinsics_id := format_intrinsics_id(message)):
                self.duplicates.record_identity(self.topics[name], intrinsics_id, arrival_ns, max_changes=6)
        else:
            self._all_transforms.add_message(message, arrival_ns, is_static=name == TF_STATIC_TOPIC)
            if name == TF_STATIC_TOPIC:
                self._static_transforms.add_message(message)
        return self._release_frames(arrival_ns)

    def flush(self) -> list[RgbdMessages]:
        """Return the remaining frames at the end of a recording."""
        self._queue_pairs(self.matcher.pop_pairs(is_finished=True))
        return self._release_frames(now_ns=None)

    def get_depth_messages(self, image: Message, arrival_ns: int) -> CameraMessages | None:
        """Return a depth image with its CameraInfo at once, or None if its intrinsics are not known."""
        info = self._infos[DEPTH_INFO].peek_info(image)
        if not (info or self._intrinsics_overrides[DEPTH_INFO]) or self.duplicates.get_error(arrival_ns):
            return None
        return self._bundle_messages(DEPTH_IMAGE, DEPTH_INFO, image, info)

    def describe_match_failure(self) -> str:
        """Return the likely reason that images arrive and are not matched."""
        skew_ns = self.matcher.estimate_skew_ns()
        if skew_ns is None:
            return f"images on {self.topics[COLOR_IMAGE]} and {self.topics[DEPTH_IMAGE]} do not arrive together"
        skew_s = skew_ns / NS_PER_S
        return (
            f"depth stamps are {skew_s:+.3f} s from color stamps. With time_offset {self.settings.time_offset:g} "
            f"that is beyond sync_tolerance {self.settings.sync_tolerance:g}. "
            f"Set time_offset to {-skew_s:.3f} if the two clocks differ. If the stamps are correct, "
            f"raise sync_tolerance, and check that neither stream is delayed by over {MAX_LAG_NS / NS_PER_S:g} s"
        )

    def assemble_frame(self, color: StampedMessage, depth: StampedMessage) -> RgbdMessages:
        """Add CameraInfo and the transform to a pair of images. Raises InputError if either is missing."""
        overrides = self._intrinsics_overrides
        if missing := [self.topics[name] for name, infos in self._infos.items() if not infos and not overrides[name]]:
            raise InputError(f"no camera info on {' or '.join(dict.fromkeys(missing))}")
        color_messages = self._match_camera_info(COLOR_IMAGE, COLOR_INFO, color.message)
        depth_messages = self._match_camera_info(DEPTH_IMAGE, DEPTH_INFO, depth.message)
        self.skew_ns = depth.stamp_ns - color.stamp_ns if color.stamp_ns and depth.stamp_ns else 0
        if abs(lag_ns := color.arrival_ns - depth.arrival_ns) > _LAG_WARNING_NS:
            self._warn(f"{'Color' if lag_ns > 0 else 'Depth'} arrives over 0.5 s late, and is paired by its stamps")
        stamp_ns = color.stamp_ns or depth.stamp_ns
        arrival_ns = max(color.arrival_ns, depth.arrival_ns)
        transform = self._find_transform(depth_messages.frame_id, color_messages.frame_id, stamp_ns, arrival_ns)
        is_overridden = self._transform_override is not None
        return RgbdMessages(color_messages, depth_messages, transform, is_overridden, stamp_ns, arrival_ns)

    def _queue_pairs(self, pairs: list[ImagePair]) -> None:
        self.pair_count += len(pairs)
        self._waiting_pairs += pairs

    def _release_frames(self, now_ns: int | None) -> list[RgbdMessages]:
        """Assemble the waiting pairs in order. CameraInfo and TF often follow their image, so a pair waits for them.

        `now_ns` is None at the end of a recording, when nothing waits or times out.
        """
        frames = []
        while self._waiting_pairs:
            pair = self._waiting_pairs[0]
            arrival_ns = max(image.arrival_ns for image in pair)
            has_timed_out = now_ns is not None and now_ns - arrival_ns >= _MAX_WAIT_NS
            may_wait = now_ns is not None and not has_timed_out and len(self._waiting_pairs) <= _MAX_WAITING_PAIRS
            is_info_pending = any(
                not self._intrinsics_overrides[name] and self._infos[name].is_info_pending(image.stamp_ns)
                for name, image in zip(CAMERA_INFO_INPUTS, pair)
            )
            if is_info_pending and may_wait:
                break
            try:
                if duplicate_error := self.duplicates.get_error(arrival_ns):
                    self.last_error = duplicate_error
                elif any(self.duplicates.has_new_identity(self.topics[name], arrival_ns) for name in IMAGE_INPUTS):
                    self.last_error = "the images' frame ids keep changing"
                elif (
                    is_info_pending or not has_timed_out
                ):  # It uses the previous CameraInfo if its own never came, and is otherwise dropped.
                    frames.append(self.assemble_frame(*pair))
                    self.last_error = ""
            except InputError as error:
                self.last_error = str(error)
                if len(self._waiting_pairs) == 1 or (may_wait and isinstance(error, TransformUnavailableError)):
                    break
            self._waiting_pairs.popleft()
        return frames

    def _match_camera_info(self, image_name: str, info_name: str, image: Message) -> CameraMessages:
        infos = self._infos[info_name]
        info = infos.peek_info(image) if self._intrinsics_overrides[info_name] else infos.match_info(image)
        return self._bundle_messages(image_name, info_name, image, info)

    def _bundle_messages(self, image_name: str, info_name: str, image: Message, info: Message) -> CameraMessages:
        override = self._intrinsics_overrides[info_name]
        return CameraMessages(image, info, self.topics[image_name], self.topics[info_name], override, self._warn)

    def _find_transform(
        self, depth_frame: str, color_frame: str, stamp_ns: int, arrival_ns: int
    ) -> Transform | InputError:
        """Return an invalid transform as its error, so that the frame counts as skipped. Raise if it is missing."""
        self.needs_tf = False
        is_one_frame = bool(depth_frame) and depth_frame == color_frame
        if override := self._transform_override:
            if not is_one_frame:
                self._warn(f"A transform is given, so any on TF from '{depth_frame}' to '{color_frame}' is ignored")
            elif override != Transform():
                self._warn(f"Both images have the frame '{color_frame}'. That is ignored, as a transform is given")
            return override
        if is_one_frame:
            return Transform()
        try:
            transform = self._static_transforms.lookup_transform(depth_frame, color_frame)
            self.needs_tf = transform is None
            if transform is None:
                transform = self._all_transforms.lookup_transform(depth_frame, color_frame, stamp_ns, arrival_ns)
        except TransformUnavailableError:
            raise
        except InputError as error:
            return error
        if transform is None:
            raise InputError(
                f"no transform from the depth frame '{depth_frame}' to the color frame '{color_frame}'. "
                f"Publish one on {TF_STATIC_TOPIC} or {TF_TOPIC}, or set depth_to_color"
            )
        # Any change rebuilds the registration maps and resets the temporal filter.
        if np.abs(transform.matrix - self._last_transform.matrix).max() >= NEGLIGIBLE_CHANGE:
            self._last_transform = transform
        return self._last_transform
