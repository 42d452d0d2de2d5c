"""Counts and timings for the reports, in constant memory."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter
from typing import Any

import numpy as np

BIN_RATIO = 1.005
PERCENTILES = {"median": 50, "p90": 90, "p99": 99, "max": 100}


class DurationHistogram:
    """A histogram of durations, with bins 0.5% wide.

    The first duration includes the warm-up, so it is discarded when another is added.
    """

    def __init__(self) -> None:
        self._bins: Counter[int] = Counter()
        self._sample_count = 0

    def add_duration(self, seconds: float) -> None:
        self._sample_count += 1
        if self._sample_count == 2:
            self._bins.clear()
        self._bins[round(math.log(max(seconds, 1e-9), BIN_RATIO))] += 1

    def get_summary_ms(self) -> dict[str, float]:
        bins, counts = np.array(sorted(self._bins.items())).T
        values, cumulative_counts = 1e3 * BIN_RATIO**bins, 100 * counts.cumsum()
        metrics = {"mean": np.average(values, weights=counts)} | {
            name: values[cumulative_counts.searchsorted(percent * counts.sum())]
            for name, percent in PERCENTILES.items()
        }
        return {name: round(float(metric), 3) for name, metric in metrics.items()}


class PlaybackStatistics:
    """Accumulates the counts and the per-step durations of one playback."""

    def __init__(self) -> None:
        self.frame_set_count = self.detection_count = 0
        self._work_share_sum = 0.0
        self._durations: dict[str, DurationHistogram] = defaultdict(DurationHistogram)
        self._start_time = self._first_result_time = perf_counter()

    @contextmanager
    def measure_duration(self, step: str) -> Iterator[None]:
        start = perf_counter()
        yield
        self._durations[step].add_duration(perf_counter() - start)

    def record_decode_time(self, seconds: float) -> None:
        self._durations["decode"].add_duration(seconds)

    def record_frame_set(
        self, detection_count: int, work_share: float, backbone_s: float, fusion_s: float
    ) -> None:
        self._durations["backbone"].add_duration(backbone_s)
        self._durations["fusion"].add_duration(fusion_s)
        self._durations["latency"].add_duration(backbone_s + fusion_s)
        if not self.frame_set_count:
            self._first_result_time = perf_counter()
        self.frame_set_count += 1
        self.detection_count += detection_count
        self._work_share_sum += work_share

    @property
    def work_skipped(self) -> float:
        return 1 - self._work_share_sum / self.frame_set_count

    def get_timings(self) -> dict[str, Any]:
        """Return report.json's timings. Start-up includes the first frame set, which warms up the stages."""
        now = perf_counter()
        steady_state_count = self.frame_set_count - 1
        return {
            "total_s": round(now - self._start_time, 3),
            "start_up_s": round(self._first_result_time - self._start_time, 3),
            "frame_sets_per_second": round(
                steady_state_count / (now - self._first_result_time)
                if steady_state_count
                else 1 / (now - self._start_time),
                3,
            ),
            **{f"{step}_ms": histogram.get_summary_ms() for step, histogram in self._durations.items()},
        }
