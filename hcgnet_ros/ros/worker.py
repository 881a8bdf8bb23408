"""A worker thread with a queue of one, which bounds latency when the camera is faster than the pipeline."""

import threading
import time
from collections.abc import Callable
from typing import Generic, TypeVar

Job = TypeVar("Job")


class LatestJobWorker(Generic[Job]):
    """Calls `process_job` on its own thread with the latest submitted job. An exception ends the thread."""

    def __init__(self, process_job: Callable[[Job], None]) -> None:
        self.is_stopping = False
        self._process_job = process_job
        self._condition = threading.Condition()
        self._pending_job: Job | None = None
        self._job_start_s: float | None = None
        self._thread = threading.Thread(target=self._run_jobs, name="hcgnet", daemon=True)
        self._thread.start()

    @property
    def is_alive(self) -> bool:
        """Whether the thread runs."""
        return self._thread.is_alive()

    @property
    def busy_duration_s(self) -> float:
        """The time that the current job has taken so far, or 0."""
        start_s = self._job_start_s
        return 0 if start_s is None else time.monotonic() - start_s

    def submit_job(self, job: Job) -> bool:
        """Queue `job`, and return whether it replaced a pending one."""
        with self._condition:
            has_replaced = self._pending_job is not None
            self._pending_job = job
            self._condition.notify()
        return has_replaced

    def stop(self, timeout_s: float) -> None:
        """Discard the pending job, and wait up to `timeout_s` for the current one."""
        with self._condition:
            self.is_stopping = True
            self._condition.notify()
        self._thread.join(timeout_s)

    def _run_jobs(self) -> None:
        while True:
            with self._condition:
                self._condition.wait_for(lambda: self.is_stopping or self._pending_job is not None)
                job = self._pending_job
                self._pending_job = None
            if self.is_stopping or job is None:
                return
            self._job_start_s = time.monotonic()
            self._process_job(job)
            self._job_start_s = None
