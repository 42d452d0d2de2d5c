"""Runs the command line in-process, which avoids the start-up time of a new process."""

import signal
import sys
from contextlib import contextmanager
from unittest.mock import patch

import pytest

from delta_perception.shutdown import STOP_SIGNALS
from delta_tools import cli


@contextmanager
def _preserve_signal_handlers():
    handlers = {signal_number: signal.getsignal(signal_number) for signal_number in STOP_SIGNALS}
    yield
    for signal_number, handler in handlers.items():
        signal.signal(signal_number, handler)


@contextmanager
def _preserve_test_timeout():
    """Restore pytest-timeout's SIGALRM handler and timer, which `StopRequest.allow_interrupts` replaces."""
    handler, (remaining_s, _) = signal.getsignal(signal.SIGALRM), signal.getitimer(signal.ITIMER_REAL)
    try:
        yield
    finally:
        signal.signal(signal.SIGALRM, handler)
        signal.setitimer(signal.ITIMER_REAL, remaining_s)


def run_cli(*arguments):
    """Run the command with `arguments`, and return its exit status or error message."""
    argv = ["delta-perception", *map(str, arguments)]
    with (
        _preserve_test_timeout(),
        _preserve_signal_handlers(),
        patch.object(sys, "argv", argv),
        pytest.raises(SystemExit) as exit_info,
    ):
        cli.main()
    return exit_info.value.code
