"""SIGINT and SIGTERM handling for the nodes and the commands.

Native code can suppress an exception from a signal handler, or replace it with another. So the stop request
is stored, and the exception is raised periodically until it propagates.
"""

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
RETRY_PERIOD_S = 0.2


class StopInterrupt(BaseException):
    """Raised on a stop request.

    Not a KeyboardInterrupt: if that propagates through an `exec`, Python exits by the signal even if it is
    caught.
    """


class StopRequest:
    """Installs handlers for STOP_SIGNALS, and records the first signal in `signal_number`."""

    def __init__(self) -> None:
        self.signal_number, self._may_interrupt = 0, False
        for stop_signal in STOP_SIGNALS:
            signal.signal(stop_signal, self._on_signal)

    def raise_if_requested(self) -> None:
        if self.signal_number:
            raise StopInterrupt

    @contextmanager
    def allow_interrupts(self) -> Iterator[None]:
        """Let a signal raise StopInterrupt in this block. Elsewhere only `raise_if_requested` raises it."""
        self._may_interrupt = True
        try:
            self.raise_if_requested()
            yield
        finally:
            self._may_interrupt = False
            signal.setitimer(signal.ITIMER_REAL, 0)
            self.raise_if_requested()

    def _on_signal(self, signal_number: int, _: object) -> None:
        # Under launch a SIGINT arrives twice, and the second must not interrupt the clean-up.
        for stop_signal in STOP_SIGNALS:
            signal.signal(stop_signal, signal.SIG_IGN)
        self.signal_number, sys.unraisablehook = signal_number, _report_unraisable_exception
        if self._may_interrupt:
            signal.signal(signal.SIGALRM, self._retry_interrupt)
            signal.setitimer(signal.ITIMER_REAL, RETRY_PERIOD_S, RETRY_PERIOD_S)
            raise StopInterrupt

    def _retry_interrupt(self, *_: object) -> None:
        is_cleaning_up = sys.exception() is not None
        if self._may_interrupt and not is_cleaning_up:
            raise StopInterrupt


def _report_unraisable_exception(unraisable: "sys.UnraisableHookArgs") -> None:
    """Suppress the traceback that Python prints for a StopInterrupt raised inside a finaliser."""
    if unraisable.exc_type is not StopInterrupt:
        sys.__unraisablehook__(unraisable)
