"""Matches color and depth images by nearest stamp. docs/design.md says why `message_filters` is not used."""

from collections import deque
from itertools import pairwise, product
from statistics import median_high
from typing import NamedTuple

from hcgnet_ros.messages.fields import Message

MAX_LAG_NS = 2_500_000_000  # By which one stream may arrive after the other.
MAX_QUEUE_BYTES = 256 << 20  # Of each stream.
_MIN_QUEUE_LENGTH = 15  # This many images are kept beyond MAX_LAG_NS, if they fit.
_MAX_QUEUE_LENGTH = 256
_ARRIVAL_TOLERANCE_NS = 100_000_000  # Arrival times jitter far more than stamps.


class StampedMessage(NamedTuple):
    """A message with its header's stamp, which is 0 if the driver set none, and its arrival time."""

    stamp_ns: int
    arrival_ns: int
    message: Message


ImagePair = tuple[StampedMessage, StampedMessage]  # Color and depth.


class _ImageQueue:
    def __init__(self) -> None:
        self.pending: deque[StampedMessage] = deque(maxlen=_MAX_QUEUE_LENGTH)
        self.recent: deque[StampedMessage] = deque(maxlen=8)  # Times only, of matched images too.

    def add_image(self, image: StampedMessage) -> None:
        pending = self.pending
        if self.recent and image.stamp_ns < self.recent[-1].stamp_ns:  # A bag looped, or the camera restarted.
            pending.clear()
            self.recent.clear()
        pending.append(image)
        self.recent.append(image._replace(message=None))
        while len(pending) > _MIN_QUEUE_LENGTH and image.arrival_ns - pending[0].arrival_ns > MAX_LAG_NS:
            pending.popleft()
        while len(pending) > 2 and self.count_bytes() > MAX_QUEUE_BYTES:
            # Drop where the queue is densest. If the oldest went first, a late stream would never find a match.
            gaps = {i: pending[i + 1].arrival_ns - pending[i - 1].arrival_ns for i in range(1, len(pending) - 1)}
            is_oldest_expired = image.arrival_ns - pending[0].arrival_ns > MAX_LAG_NS
            del pending[0 if is_oldest_expired else min(gaps, key=gaps.__getitem__)]

    def count_bytes(self) -> int:
        return sum(len(getattr(image.message, "data", ())) for image in self.pending)

    def drop_through(self, last: StampedMessage) -> None:
        while self.pending.popleft() is not last:
            pass


class ApproximateTimeMatcher:
    """Emits a pair as soon as no later image could be a nearer match, so that a lost image causes no lasting slip.

    If either stream has no stamps, arrival times are matched instead.

    Attributes:
        tolerance_ns: The largest difference between matched stamps.
        depth_offset_ns: Added to depth stamps before matching.
    """

    def __init__(self, tolerance_ns: int = 0, depth_offset_ns: int = 0) -> None:
        self.tolerance_ns = tolerance_ns
        self.depth_offset_ns = depth_offset_ns
        self.clear_queues()

    def clear_queues(self) -> None:
        """Discard all images."""
        self._color = _ImageQueue()
        self._depth = _ImageQueue()

    def add_image(self, image: StampedMessage, is_depth: bool) -> list[ImagePair]:
        """Queue `image`, and return the pairs that are now certain."""
        (self._depth if is_depth else self._color).add_image(image)
        return self.pop_pairs()

    def pop_pairs(self, is_finished: bool = False) -> list[ImagePair]:
        """Return the pairs that are certain, oldest first. `is_finished` means that no more images will arrive."""
        return list(iter(lambda: self._pop_pair(is_finished), None))

    def estimate_skew_ns(self) -> int | None:
        """Return depth stamp minus color stamp, of the two recent images that arrived closest together."""
        if not self._color.recent or not self._depth.recent or self._lacks_stamps():
            return None
        candidates = product(self._color.recent, self._depth.recent)
        color, depth = min(candidates, key=lambda pair: abs(pair[0].arrival_ns - pair[1].arrival_ns))
        return depth.stamp_ns - color.stamp_ns

    def _lacks_stamps(self) -> bool:
        return any(queue.recent and not queue.recent[-1].stamp_ns for queue in (self._color, self._depth))

    def _pop_pair(self, is_finished: bool) -> ImagePair | None:
        use_arrival = self._lacks_stamps()
        tolerance_ns = max(self.tolerance_ns, _ARRIVAL_TOLERANCE_NS) if use_arrival else self.tolerance_ns
        offset_ns = 0 if use_arrival else self.depth_offset_ns

        def get_time_ns(image: StampedMessage) -> int:
            return image.arrival_ns if use_arrival else image.stamp_ns

        candidates = [
            (color, depth, skew_ns)
            for color, depth in product(self._color.pending, self._depth.pending)
            if abs(skew_ns := get_time_ns(depth) + offset_ns - get_time_ns(color)) <= tolerance_ns
        ]
        for color, depth, skew_ns in candidates:  # Oldest first.
            if any((c is color or d is depth) and abs(other_ns) < abs(skew_ns) for c, d, other_ns in candidates):
                continue
            queue, earlier = (self._color, color) if skew_ns > 0 else (self._depth, depth)
            periods_ns = [end - start for start, end in pairwise(map(get_time_ns, queue.recent)) if end > start]
            may_get_successor = earlier is queue.pending[-1] and not is_finished
            if may_get_successor and periods_ns and abs(skew_ns) > median_high(periods_ns) / 2:
                return None  # That stream's next image should be a nearer match.
            self._color.drop_through(color)
            self._depth.drop_through(depth)
            return color, depth
        return None
