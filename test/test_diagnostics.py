"""The node's parts that need no ROS: the health monitor, the log throttle and the worker."""

import threading

import pytest

from hcgnet_ros.messages.synchronizer import RgbdSynchronizer
from hcgnet_ros.messages.throttle import LogThrottle
from hcgnet_ros.messages.topics import CAMERA_INFO_INPUTS, IMAGE_INPUTS
from hcgnet_ros.parameters.declarations import Settings
from hcgnet_ros.pipeline.pipeline import PipelineStatus
from hcgnet_ros.ros.diagnostics import Event, HealthMonitor, State
from hcgnet_ros.ros.worker import LatestJobWorker

HEALTHY = (Event.COLOR_RECEIVED, Event.DEPTH_RECEIVED, Event.SYNCHRONIZED, Event.PUBLISHED)


@pytest.mark.parametrize(
    ("events", "warning", "busy_s", "now_s", "expected_state", "expected_level"),
    [
        ((), "", 0, 4.9, State.STARTING, "OK"),
        ((), "", 0, 5.1, State.NO_IMAGES, "WARN"),
        (HEALTHY[:2], "", 0, 6, State.NO_FRAMES, "WARN"),
        (HEALTHY, "", 0, 8.9, State.RUNNING, "OK"),
        (HEALTHY, "", 0, 9.1, State.NO_IMAGES, "WARN"),
        (HEALTHY, "misaligned", 0, 6, State.BAD_OUTPUT, "WARN"),
        (HEALTHY[:3], "misaligned", 0, 6, State.RUNNING, "OK"),
        ((*HEALTHY, Event.SKIPPED), "", 0, 6, State.SKIPPING, "WARN"),
        ((*HEALTHY, Event.FAILED), "", 0, 6, State.FAILING, "ERROR"),
        (HEALTHY, "", 9.9, 6, State.RUNNING, "OK"),
        (HEALTHY, "", 10.1, 6, State.STALLED, "ERROR"),
    ],
)
def test_health_monitor_state(events, warning, busy_s, now_s, expected_state, expected_level):
    synchronizer = RgbdSynchronizer({name: name for name in IMAGE_INPUTS + CAMERA_INFO_INPUTS}, Settings())
    monitor = HealthMonitor(synchronizer, now_s=0)
    for event in events:
        monitor.record_event(event, now_s=4)
    state = monitor.diagnose(PipelineStatus(warning=warning), True, busy_s, now_s).state
    assert (state, state.level) == (expected_state, expected_level)


def test_log_throttle_ignores_values():
    throttle = LogThrottle(10)
    assert throttle.should_log("frame 'a' is 3 s old", 0)
    assert not throttle.should_log("frame 'b' is 4 s old", 9.9)
    assert throttle.should_log("another warning", 9.9)
    assert throttle.should_log("frame 'b' is 4 s old", 10.1)


def test_busy_worker_continues_with_latest_job():
    processed = []
    started = threading.Semaphore(0)
    release = threading.Event()

    def process_job(job):
        processed.append(job)
        started.release()
        release.wait()

    worker = LatestJobWorker(process_job)
    worker.submit_job(0)
    assert started.acquire(timeout=30)
    assert [worker.submit_job(job) for job in (1, 2, 3)] == [False, True, True]
    release.set()
    assert started.acquire(timeout=30)
    worker.stop(30)
    assert processed == [0, 3]
    assert not worker.is_alive
