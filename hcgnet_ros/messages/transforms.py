"""A TF buffer that needs no ROS. Transforms on /tf are interpolated to the image's stamp, and expire."""

from collections import deque
from typing import NamedTuple

import numpy as np

from hcgnet_ros.geometry.camera import Transform
from hcgnet_ros.messages.fields import NS_PER_S, Message, get_stamp_ns
from hcgnet_ros.messages.topics import TF_TOPIC, normalize_frame_id
from hcgnet_ros.utils.errors import InputError

# In meters, and per element of a rotation matrix or a quaternion: 0.1 px at a focal length of 2000 px and 1 m.
NEGLIGIBLE_CHANGE = 5e-5
_BUFFER_DURATION_NS = 5 * NS_PER_S
_MAX_SAMPLE_COUNT = 5000
_MIN_TIMEOUT_NS = 2 * NS_PER_S
_TIMEOUT_PERIODS = 3
_MAX_INTERPOLATION_GAP_NS = NS_PER_S


class TransformUnavailableError(InputError):
    """TF has no value for the requested time. It may still arrive."""


class _Sample(NamedTuple):
    stamp_ns: int
    arrival_ns: int
    pose: tuple[float, ...]  # x, y, z, qx, qy, qz, qw. Validated only when used, since most links never are.


def _read_pose(transform: Message) -> tuple[float, ...]:
    translation, rotation = transform.translation, transform.rotation
    return translation.x, translation.y, translation.z, rotation.x, rotation.y, rotation.z, rotation.w


def _is_same_pose(first: tuple[float, ...], second: tuple[float, ...]) -> bool:
    return first == second or all(abs(a - b) < NEGLIGIBLE_CHANGE for a, b in zip(first, second))


def decode_transform(transform: Message) -> Transform:
    """Convert a geometry_msgs/Transform. On TF, it maps points from the child frame into the parent frame."""
    pose = _read_pose(transform)
    return Transform.from_quaternion(pose[:3], pose[3:])


def _interpolate_poses(before: tuple[float, ...], after: tuple[float, ...], fraction: float) -> Transform:
    """Interpolate the translation linearly and the rotation spherically."""
    for pose in (before, after):
        Transform.from_quaternion(pose[:3], pose[3:])  # Raises for an invalid pose.
    start, end = np.array(before), np.array(after)
    cosine = start[3:] @ end[3:]
    arc = np.arccos(min(abs(cosine), 1)) / np.pi
    start_weight, end_weight = (weight * np.sinc(weight * arc) for weight in (1 - fraction, fraction))
    quaternion = start_weight * start[3:] + np.copysign(end_weight, cosine) * end[3:]
    translation = start[:3] + fraction * (end[:3] - start[:3])
    return Transform.from_quaternion(translation.tolist(), (quaternion / np.linalg.norm(quaternion)).tolist())


class _Link:
    """The recent poses of one frame in its parent."""

    def __init__(self, parent: str, is_static: bool) -> None:
        self.parent = parent
        self.is_static = is_static
        self._samples: deque[_Sample] = deque(maxlen=1 if is_static else _MAX_SAMPLE_COUNT)
        self._reference_pose: tuple[float, ...] = ()
        self._last_motion_ns: int | None = None  # An arrival time.

    def add_sample(self, sample: _Sample) -> None:
        samples = self._samples
        if samples and sample.stamp_ns < samples[-1].stamp_ns - _MAX_INTERPOLATION_GAP_NS // 10:  # A bag looped.
            samples.clear()
        elif samples and sample.stamp_ns < samples[-1].stamp_ns:
            return
        if not self._reference_pose or not _is_same_pose(sample.pose, self._reference_pose):
            self._last_motion_ns = sample.arrival_ns if self._reference_pose else None
            self._reference_pose = sample.pose
        samples.append(sample)
        while len(samples) > 2 and sample.arrival_ns - samples[0].arrival_ns > _BUFFER_DURATION_NS:
            samples.popleft()

    def get_transform(self, stamp_ns: int, arrival_ns: int) -> Transform:
        """Return the pose for an image with this stamp and arrival time."""
        samples = self._samples
        newest = samples[-1]
        if not self.is_static:
            has_stamps = bool(stamp_ns and newest.stamp_ns)
            is_moving = self._last_motion_ns is not None and arrival_ns - self._last_motion_ns < _BUFFER_DURATION_NS
            if is_moving and has_stamps:
                return self._interpolate(stamp_ns)
            # Extrinsics that a driver repeats on /tf are valid between repetitions, whatever clock stamps them.
            age_ns = arrival_ns - newest.arrival_ns
            if has_stamps:
                age_ns = min(age_ns, abs(stamp_ns - newest.stamp_ns))
            period_ns = newest.arrival_ns - samples[-2].arrival_ns if len(samples) > 1 else 0
            if age_ns > max(_MIN_TIMEOUT_NS, _TIMEOUT_PERIODS * min(period_ns, 2 * _BUFFER_DURATION_NS)):
                raise TransformUnavailableError(f"has expired: the last on {TF_TOPIC} is {age_ns / NS_PER_S:.1f} s old")
        return Transform.from_quaternion(newest.pose[:3], newest.pose[3:])

    def _interpolate(self, stamp_ns: int) -> Transform:
        after = None
        for before in reversed(self._samples):
            if before.stamp_ns == stamp_ns:
                return Transform.from_quaternion(before.pose[:3], before.pose[3:])
            if before.stamp_ns < stamp_ns:
                if after is None:
                    break
                gap_ns = after.stamp_ns - before.stamp_ns
                if gap_ns > _MAX_INTERPOLATION_GAP_NS and not _is_same_pose(before.pose, after.pose):
                    raise InputError(f"it moved during a gap of {gap_ns / NS_PER_S:.1f} s on {TF_TOPIC}")
                return _interpolate_poses(before.pose, after.pose, (stamp_ns - before.stamp_ns) / gap_ns)
            after = before
        offset_s = (before.stamp_ns - stamp_ns) / NS_PER_S
        raise TransformUnavailableError(
            f"moves, and has no value at the image's stamp: the nearest on {TF_TOPIC} is {offset_s:+.3f} s from it"
        )


class TransformBuffer:
    """The TF tree."""

    def __init__(self) -> None:
        self._links: dict[str, _Link] = {}  # By child frame.

    def add_message(self, message: Message, arrival_ns: int = 0, is_static: bool = True) -> None:
        """Store the transforms of a TFMessage."""
        for stamped in message.transforms:
            child = normalize_frame_id(stamped.child_frame_id)
            parent = normalize_frame_id(stamped.header.frame_id)
            link = self._links.get(child)
            if link and link.is_static and link.parent == parent and not is_static:
                continue  # Some drivers send their extrinsics on both topics.
            if is_static or link is None or link.parent != parent:
                link = self._links[child] = _Link(parent, is_static)
            link.add_sample(_Sample(get_stamp_ns(stamped), arrival_ns, _read_pose(stamped.transform)))

    def lookup_transform(self, source: str, target: str, stamp_ns: int = 0, arrival_ns: int = 0) -> Transform | None:
        """Return the transform of points from `source` into `target`, or None if no chain connects the frames.

        Args:
            source: A frame id.
            target: A frame id.
            stamp_ns: The image's stamp. If it or the transform's is 0, the newest value is used.
            arrival_ns: The image's arrival time, on the clock of `add_message`.

        Raises:
            TransformUnavailableError: A link of the chain has expired, or has no value at `stamp_ns`.
            InputError: A link of the chain is invalid.
        """
        source_chain, target_chain = self._list_ancestors(source), self._list_ancestors(target)
        root = next((frame for frame in source_chain if frame and frame in target_chain), None)
        if root is None:
            return None
        source_to_root, target_to_root = (
            self._compose_links(chain[: chain.index(root)], stamp_ns, arrival_ns)
            for chain in (source_chain, target_chain)
        )
        return target_to_root.inverse() @ source_to_root

    def _list_ancestors(self, frame: str) -> list[str]:
        chain = [frame]
        while (link := self._links.get(chain[-1])) and link.parent not in chain:
            chain.append(link.parent)
        return chain

    def _compose_links(self, children: list[str], stamp_ns: int, arrival_ns: int) -> Transform:
        transform = Transform()
        for child in children:
            try:
                transform = self._links[child].get_transform(stamp_ns, arrival_ns) @ transform
            except TransformUnavailableError as error:
                raise TransformUnavailableError(f"the transform of '{child}' {error}") from error
            except InputError as error:
                raise InputError(f"the transform of '{child}' is invalid: {error}") from error
        return transform
