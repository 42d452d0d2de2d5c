import pytest

from delta_perception.ros.watchdog import Watchdog


@pytest.mark.parametrize(
    ("tick_times_s", "timeout_s"),
    [([0], 5), ([0, 0.03, 0.06], 0.5), ([0, 1, 2], 3), ([0, 4, 8], 5), ([0, 0.1, 0.2, 60], 0.5)],
    ids=["no_period_yet", "fast", "slow", "capped", "after_an_outage"],
)
def test_watchdog_expires_after_three_periods(tick_times_s, timeout_s):
    now = [0.0]
    watchdog = Watchdog(5, lambda: now[0])
    assert not watchdog.is_alive
    for now[0] in tick_times_s:
        watchdog.record_tick()
    now[0] = tick_times_s[-1] + timeout_s - 0.01
    assert watchdog.is_alive
    now[0] += 0.02
    assert (watchdog.is_alive, watchdog.rate_hz) == (False, 0)
