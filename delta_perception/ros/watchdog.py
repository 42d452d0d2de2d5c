"""Detects that a periodic event has stopped, on the steady clock. Needs no ROS."""

import math
import time
from collections import deque
from collections.abc import Callable
from statistics import median_low

MAX_MISSED_PERIODS = 3
MIN_TIMEOUT_S = 0.5
INTERVAL_HISTORY_LENGTH = 5


def compute_timeout_s(typical_s: float) -> float:
    """Return the time after which an operation that normally takes `typical_s` is considered stalled."""
    return max(MAX_MISSED_PERIODS * typical_s, MIN_TIMEOUT_S)


class Watchdog:
    """Reports whether ticks still arrive. The timeout derives from their period, up to `max_timeout_s`."""

    def __init__(self, max_timeout_s: float, clock: Callable[[], float] = time.monotonic) -> None:
        self.tick_count = 0
        self._max_timeout_s, self._clock = max_timeout_s, clock
        self._intervals_s: deque[float] = deque(maxlen=INTERVAL_HISTORY_LENGTH)
        self._last_tick_s, self._period_s = -math.inf, math.inf

    def record_tick(self) -> None:
        now_s = self._clock()
        if self.tick_count:
            self._intervals_s.append(now_s - self._last_tick_s)
            self._period_s = median_low(self._intervals_s)  # an outage must not lower the estimated rate
        self._last_tick_s = now_s
        self.tick_count += 1

    @property
    def is_alive(self) -> bool:
        timeout_s = min(compute_timeout_s(self._period_s), self._max_timeout_s)
        return self._clock() - self._last_tick_s <= timeout_s

    @property
    def rate_hz(self) -> float:
        return 1 / self._period_s if self._period_s and self.is_alive else 0.0
