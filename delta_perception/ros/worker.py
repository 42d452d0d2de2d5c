"""The compute thread, which leaves the node free to receive messages and report. Needs no ROS."""

import threading
import time
from collections import deque
from collections.abc import Callable
from statistics import median_low

from delta_perception.ros.watchdog import INTERVAL_HISTORY_LENGTH, compute_timeout_s


class Worker[Job]:
    """Runs `handler` on jobs in a thread. At most one job is pending.

    A job that is submitted while another is pending replaces it with `merge_jobs(pending, newer)`.
    """

    def __init__(
        self,
        handler: Callable[[Job], None],
        merge_jobs: Callable[[Job, Job], Job],
        on_failure: Callable[[Exception], None],
    ) -> None:
        self.superseded_count = 0
        self._handler, self._merge_jobs, self._on_failure = handler, merge_jobs, on_failure
        self._condition = threading.Condition()
        self._pending_job: Job | None = None
        self._is_busy = self._is_closed = False
        self._job_start_s = 0.0
        self._durations_s: deque[float] = deque(maxlen=INTERVAL_HISTORY_LENGTH)
        self._thread = threading.Thread(target=self._run_jobs, name="worker")
        self._thread.start()

    def submit_job(self, job: Job) -> None:
        with self._condition:
            if self._pending_job is not None:
                job = self._merge_jobs(self._pending_job, job)
                self.superseded_count += 1
            self._pending_job = job
            self._condition.notify_all()

    def is_stale(self) -> bool:
        """Return whether the running job has stalled, as on a compilation, and a newer one is pending.

        Call this from `handler`.
        """
        timeout_s = compute_timeout_s(median_low(self._durations_s or [0.0]))
        return self._pending_job is not None and time.monotonic() - self._job_start_s > timeout_s

    def wait_until_idle(self, timeout_s: float) -> None:
        """Block until no job is running or pending, for at most `timeout_s`."""
        with self._condition:
            self._condition.wait_for(lambda: self._pending_job is None and not self._is_busy, timeout_s)

    def cancel_pending_and_wait(self) -> None:
        """Discard the pending job, and block until the running job has finished."""
        with self._condition:
            self._pending_job = None
            self._condition.wait_for(lambda: not self._is_busy)

    def close(self) -> None:
        with self._condition:
            self._is_closed = True
            self._condition.notify_all()
        self._thread.join()

    def _run_jobs(self) -> None:
        while (job := self._wait_for_job()) is not None:
            self._job_start_s = time.monotonic()
            try:
                self._handler(job)
            except Exception as error:
                self._on_failure(error)
            self._durations_s.append(time.monotonic() - self._job_start_s)

    def _wait_for_job(self) -> Job | None:
        with self._condition:
            self._is_busy = False
            self._condition.notify_all()
            self._condition.wait_for(lambda: self._is_closed or self._pending_job is not None)
            if self._is_closed:
                return None
            job, self._pending_job, self._is_busy = self._pending_job, None, True
            return job
