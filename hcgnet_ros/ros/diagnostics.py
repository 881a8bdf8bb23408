"""Counts what enters and leaves the node, and derives its diagnostic status."""

import math
import statistics
from collections import Counter, deque
from enum import Enum, auto
from typing import NamedTuple

from hcgnet_ros.messages.fields import NS_PER_S
from hcgnet_ros.messages.synchronizer import RgbdSynchronizer
from hcgnet_ros.messages.topics import COLOR_IMAGE, DEPTH_IMAGE
from hcgnet_ros.pipeline.pipeline import PipelineStatus

RATE_WINDOW_S = 5.0  # Rates are averaged over this, and a stream may be silent for this long.
_STARTUP_DURATION_S = 5.0  # Missing input is reported only after this time.
_STALL_TIMEOUT_S = 10.0


class Event(Enum):
    """What is counted. A synchronized frame is then dropped, skipped, failed or published."""

    COLOR_RECEIVED = auto()
    DEPTH_RECEIVED = auto()
    SYNCHRONIZED = auto()
    DROPPED = auto()
    SKIPPED = auto()
    FAILED = auto()
    PUBLISHED = auto()


class State(Enum):
    """The node's condition."""

    STARTING = auto()
    RUNNING = auto()
    IDLE = auto()
    NO_IMAGES = auto()
    NO_FRAMES = auto()
    SKIPPING = auto()
    BAD_OUTPUT = auto()
    STALLED = auto()
    FAILING = auto()

    @property
    def level(self) -> str:
        """The name of the constant in diagnostic_msgs/DiagnosticStatus."""
        if self in (State.STARTING, State.RUNNING, State.IDLE):
            return "OK"
        return "ERROR" if self in (State.STALLED, State.FAILING) else "WARN"


class Diagnosis(NamedTuple):
    """A state and its text for the user."""

    state: State
    message: str


IMAGE_EVENTS = {COLOR_IMAGE: Event.COLOR_RECEIVED, DEPTH_IMAGE: Event.DEPTH_RECEIVED}


class HealthMonitor:
    """Event counts and rates. Times are seconds on the monotonic clock. Any thread may record."""

    def __init__(self, synchronizer: RgbdSynchronizer, now_s: float) -> None:
        self._synchronizer = synchronizer
        self._start_s = now_s
        self._event_times_s: dict[Event, deque[float]] = {event: deque(maxlen=1000) for event in Event}
        self._event_counts: Counter[Event] = Counter()
        self._last_error_messages: dict[Event, str] = {}
        self._latencies_s: deque[float] = deque(maxlen=30)

    def record_event(self, event: Event, now_s: float, error_message: str = "") -> None:
        """Count `event`. `error_message` explains SKIPPED and FAILED."""
        self._last_error_messages[event] = error_message
        self._event_times_s[event].append(now_s)
        self._event_counts[event] += 1

    def record_output(self, arrival_s: float, now_s: float) -> None:
        """Count a published frame, and its latency."""
        self.record_event(Event.PUBLISHED, now_s)
        self._latencies_s.append(now_s - arrival_s)

    def compute_rate_hz(self, event: Event, now_s: float) -> float:
        """Return the mean rate over RATE_WINDOW_S."""
        times_s = [time_s for time_s in tuple(self._event_times_s[event]) if time_s > now_s - RATE_WINDOW_S]
        if len(times_s) < 2 or times_s[-1] == times_s[0]:
            return len(times_s) / RATE_WINDOW_S
        return (len(times_s) - 1) / (times_s[-1] - times_s[0])

    def diagnose(self, status: PipelineStatus, has_subscribers: bool, busy_s: float, now_s: float) -> Diagnosis:
        """Return the most severe condition. `busy_s` is how long the current frame has taken."""
        if self.compute_rate_hz(Event.FAILED, now_s):
            return Diagnosis(State.FAILING, f"Frames fail: {self._last_error_messages[Event.FAILED]}")
        if busy_s > _STALL_TIMEOUT_S:
            return Diagnosis(State.STALLED, f"No output: one frame has taken {busy_s:.0f} s so far")
        if diagnosis := self._diagnose_inputs(now_s):
            return Diagnosis(State.STARTING, "Starting") if now_s - self._start_s < _STARTUP_DURATION_S else diagnosis
        if self.compute_rate_hz(Event.SKIPPED, now_s):
            return Diagnosis(State.SKIPPING, f"Skipping frames: {self._last_error_messages[Event.SKIPPED]}")
        if status.warning and self.compute_rate_hz(Event.PUBLISHED, now_s):
            return Diagnosis(State.BAD_OUTPUT, f"Bad output: {status.warning}")
        if has_subscribers:
            return Diagnosis(State.RUNNING, "Running")
        return Diagnosis(State.IDLE, "Idle: no output has a subscriber")

    def format_values(self, status: PipelineStatus, now_s: float) -> dict[str, str]:
        """Return the diagnostic keys that docs/node.md lists, except `device` and `weights`."""
        output_rate_hz = self.compute_rate_hz(Event.PUBLISHED, now_s)
        if not output_rate_hz:
            status = PipelineStatus()
        skew_ns = self._synchronizer.skew_ns
        if not self.compute_rate_hz(Event.SYNCHRONIZED, now_s):
            skew_ns = self._synchronizer.matcher.estimate_skew_ns() or 0
        latencies_s = tuple(self._latencies_s)
        return {
            "color_rate_hz": f"{self.compute_rate_hz(Event.COLOR_RECEIVED, now_s):.1f}",
            "depth_rate_hz": f"{self.compute_rate_hz(Event.DEPTH_RECEIVED, now_s):.1f}",
            "output_rate_hz": f"{output_rate_hz:.1f}",
            "published": str(self._event_counts[Event.PUBLISHED]),
            "dropped": str(self._event_counts[Event.DROPPED]),
            "skipped": str(self._event_counts[Event.SKIPPED]),
            "failed": str(self._event_counts[Event.FAILED]),
            "unpaired": str(self._synchronizer.unpaired_count),
            "stamp_skew_ms": f"{skew_ns / 1e6:.1f}",
            "latency_ms": f"{1000 * statistics.median(latencies_s):.1f}" if latencies_s else "",
            "alignment_px": _format_metric(status.alignment_px),
            "alignment_corrected": str(status.alignment_corrected).lower(),
            "valid_percent": _format_metric(status.valid_percent),
        }

    def _diagnose_inputs(self, now_s: float) -> Diagnosis | None:
        synchronizer = self._synchronizer
        silent_topics = [
            synchronizer.topics[name] for name, event in IMAGE_EVENTS.items() if not self.compute_rate_hz(event, now_s)
        ]
        if silent_topics:
            return Diagnosis(State.NO_IMAGES, f"No output: no images on {' or '.join(silent_topics)}")
        error_message = synchronizer.duplicates.get_error(round(now_s * NS_PER_S))
        if not error_message and not self.compute_rate_hz(Event.SYNCHRONIZED, now_s):
            error_message = synchronizer.last_error or synchronizer.describe_match_failure()
        return Diagnosis(State.NO_FRAMES, f"No output: {error_message}") if error_message else None


def _format_metric(value: float) -> str:
    return "unknown" if math.isnan(value) else f"{value:.1f}"
