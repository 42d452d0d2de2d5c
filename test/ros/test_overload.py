from queue import SimpleQueue
from threading import TIMEOUT_MAX, Event
from types import SimpleNamespace

import pytest

from delta_perception.ros.worker import Worker
from delta_perception.sync.synchronizer import MessageSet


def test_only_the_newest_job_stays_pending_on_a_busy_worker():
    handled, resume_event = SimpleQueue(), Event()
    worker = Worker(lambda job: (handled.put(job), resume_event.wait()), lambda _, newer: newer, handled.put)
    worker.submit_job(0)
    assert handled.get() == 0
    for job in (1, 2, 3):
        worker.submit_job(job)
    resume_event.set()
    assert handled.get() == 3
    worker.close()
    assert (worker.superseded_count, handled.empty()) == (2, True)


def test_wait_until_idle_returns_on_completion_or_timeout():
    handled, resume_event = [], Event()
    worker = Worker(lambda job: (resume_event.wait(), handled.append(job)), max, handled.append)
    worker.submit_job(1)
    worker.wait_until_idle(0.01)
    assert handled == []
    resume_event.set()
    worker.wait_until_idle(TIMEOUT_MAX)
    assert handled == [1]
    worker.close()


def test_a_job_is_stale_only_after_its_timeout_and_with_a_newer_job_pending(monkeypatch):
    clock, stale_flags = SimpleNamespace(now=0.0), SimpleQueue()
    monkeypatch.setattr("delta_perception.ros.worker.time", SimpleNamespace(monotonic=lambda: clock.now))
    jobs = iter(
        [(0.1, True), (0.4, True), (3, True), (3, False), (3, True), (3, True), (3, True), (0, False)]
    )

    def handle_job(job):
        duration_s, has_newer = job
        clock.now += duration_s
        if has_newer:
            worker.submit_job(next(jobs))
        stale_flags.put(worker.is_stale())

    worker = Worker(handle_job, max, stale_flags.put)
    worker.submit_job(next(jobs))
    assert [stale_flags.get() for _ in range(4)] == [False, False, True, False]
    worker.submit_job(next(jobs))
    # The timeout adapts, so a slow computer still publishes.
    assert [stale_flags.get() for _ in range(4)] == [True, False, False, False]
    worker.close()


def test_a_job_exception_is_passed_to_on_failure():
    failures = SimpleQueue()
    worker = Worker(lambda job: 1 / job, max, failures.put)
    worker.submit_job(0)
    assert isinstance(failures.get(), ZeroDivisionError)
    worker.close()


def test_merging_keeps_a_slow_camera_frame_except_after_a_clock_jump():
    pytest.importorskip("rclpy")
    from bev_fusion.ros import features_input
    from delta_perception.ros import backbone_component

    pending = MessageSet(10, {"slow": 1, "fast": 2}, after_jump=True)
    merged = backbone_component.merge_message_sets(pending, MessageSet(20, {"fast": 3}))
    assert (merged.stamp_ns, merged.frames, merged.after_jump) == (20, {"slow": 1, "fast": 3}, True)
    assert backbone_component.merge_message_sets(
        pending, MessageSet(5, {"fast": 3}, after_jump=True)
    ).frames == {"fast": 3}

    slow, fast, newer, jumped = (
        SimpleNamespace(camera=SimpleNamespace(name=name), stamp_ns=stamp_ns, after_jump=False)
        for name, stamp_ns in (("slow", 10), ("fast", 10), ("fast", 20), ("fast", 5))
    )
    assert features_input.merge_feature_sets([slow, fast], [newer]) == [slow, newer]
    assert features_input.merge_feature_sets([slow, fast], [jumped]) == [jumped]
