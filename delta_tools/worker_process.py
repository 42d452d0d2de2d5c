"""Python child processes: start, environment, messages, error transfer and termination.

Unlike those of `multiprocessing`, these processes do not run the caller's script again.
"""

import os
import pickle
import select
import signal
import socket
import struct
import subprocess
import sys
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing, nullcontext, suppress
from pathlib import Path
from threading import Thread
from typing import Any, Self

import numpy as np

from delta_perception.runtime import set_up_runtime

PACKAGE_ROOT = Path(__file__).resolve().parents[1]
LENGTH_PREFIX = struct.Struct("=Q")
SOCKET_BUFFER_BYTES = 1 << 22
MIN_OUT_OF_BAND_BYTES = 1 << 16  # out-of-band pickle buffers avoid two copies of a large array


def build_module_command(module: str) -> list[str]:
    return [sys.executable, "-P", "-m", module]


def build_module_environment() -> dict[str, str]:
    """Return an environment in which a child process imports the same packages, even from a checkout."""
    search_path = [
        os.environ.get("PYTHONPATH"),
        None if PACKAGE_ROOT.name.endswith("-packages") else str(PACKAGE_ROOT),
    ]
    return {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, search_path))}


class ChildProcess:
    """Runs `command` until it exits or `stop` is called. Leaving a `with` block calls `stop`.

    `environment` overrides inherited variables. `log` receives standard output and standard error. With
    `new_session`, the process does not receive the terminal's signals, such as Ctrl-C.
    """

    def __init__(
        self,
        command: Sequence[str],
        *,
        stop_timeout_s: float = 0,
        environment: Mapping[str, str] | None = None,
        log: Path | None = None,
        new_session: bool = False,
        stdin: int = subprocess.DEVNULL,
    ) -> None:
        self._stop_timeout_s, self._log = stop_timeout_s, log
        with log.open("wb") if log else nullcontext() as output:
            self.process = subprocess.Popen(
                command,
                stdin=stdin,
                stdout=output,
                stderr=output,
                env={**build_module_environment(), **(environment or {})},
                start_new_session=new_session,
            )

    def read_output(self) -> str:
        return self._log.read_text(encoding="utf-8", errors="replace") if self._log else ""

    def stop(self) -> int:
        """Request an exit, kill the process after `stop_timeout_s`, and return its exit code."""
        self._request_exit()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(self._stop_timeout_s)
        self.process.kill()
        return self.process.wait()

    def _request_exit(self) -> None:
        self.process.send_signal(signal.SIGINT)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()


class WorkerExitError(OSError):
    """A worker process exited abnormally without transferring an exception."""


class WorkerProcess(ChildProcess):
    """Runs `function(input_items)` in a child process. `options` are those of `ChildProcess`.

    `input_items` yields what `send_item` sends. `function` returns None, or a generator whose items
    `receive_items` yields. `function`, its exception and all items are pickled. In error messages,
    `description` follows "The process that".
    """

    def __init__(
        self,
        function: Callable[[Iterator[Any]], Generator[Any, None, None] | None],
        description: str,
        **options: Any,
    ) -> None:
        self._description = description
        self._channel, child_channel = socket.socketpair()
        with child_channel:
            try:
                for channel in (self._channel, child_channel):
                    channel.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, SOCKET_BUFFER_BYTES)
                super().__init__(build_module_command(__name__), stdin=child_channel.fileno(), **options)
            except BaseException:
                self._channel.close()
                raise
        try:
            with suppress(ConnectionError):  # the next transfer reports an early exit
                _send_object(self._channel, (function,))
        except BaseException:
            self.stop()
            raise

    def send_item(self, item: object) -> None:
        """Send one input item. If the worker has failed, raise its exception."""
        self._send_message((item,))

    def close_input(self) -> None:
        """End the worker's iteration over its input items."""
        self._send_message(None)

    def wait_for_output(self, timeout_s: float) -> bool:
        """Return whether the worker sent a message or exited within `timeout_s`."""
        poller = select.poll()
        poller.register(self._channel, select.POLLIN)
        return bool(poller.poll(timeout_s * 1000))

    def receive_items(self) -> Iterator[Any]:
        """Yield the worker's output items, then raise its exception, if any."""
        while True:
            try:
                message = _receive_object(self._channel)
            except (EOFError, ConnectionError):
                raise self._create_exit_error() from None
            if message is None:
                return
            if isinstance(message, Exception):
                raise message
            yield message[0]

    def wait_for_exit(self) -> list[Any]:
        """Return the remaining output items once the worker has exited. Raise if it failed."""
        items = list(self.receive_items())
        if self.process.wait():
            raise self._create_exit_error()
        return items

    def _send_message(self, message: object) -> None:
        try:
            _send_object(self._channel, message)
        except ConnectionError:
            self.wait_for_exit()
            raise

    def _request_exit(self) -> None:
        self._channel.close()  # the worker's next transfer fails, which runs its clean-up code

    def _create_exit_error(self) -> WorkerExitError:
        return WorkerExitError(
            f"The process that {self._description} ended with status {self.process.wait()}."
        )


def exit_on_disconnect() -> None:
    """Make the calling worker exit as soon as its parent does. It must not read input items afterwards."""

    def wait_for_disconnect() -> None:
        with suppress(OSError):
            os.read(sys.stdin.fileno(), 1)
        os._exit(1)

    Thread(target=wait_for_disconnect, daemon=True).start()


def _send_object(channel: socket.socket, value: object) -> None:
    out_of_band_buffers: list[memoryview] = []

    def is_in_band(buffer: pickle.PickleBuffer) -> bool:
        if is_large := buffer.raw().nbytes >= MIN_OUT_OF_BAND_BYTES:
            out_of_band_buffers.append(buffer.raw())
        return not is_large

    pickled = pickle.dumps(value, 5, buffer_callback=is_in_band)
    header = pickle.dumps(
        (pickled, [out_of_band_buffer.nbytes for out_of_band_buffer in out_of_band_buffers])
    )
    channel.sendall(LENGTH_PREFIX.pack(len(header)) + header)
    for out_of_band_buffer in out_of_band_buffers:
        channel.sendall(out_of_band_buffer)


def _receive_object(channel: socket.socket) -> Any:
    def receive_bytes(length: int) -> memoryview:
        remaining = buffer = np.empty(length, np.uint8).data
        while remaining:
            if not (byte_count := channel.recv_into(remaining, 0, socket.MSG_WAITALL)):
                raise EOFError
            remaining = remaining[byte_count:]
        return buffer

    pickled, lengths = pickle.loads(receive_bytes(*LENGTH_PREFIX.unpack(receive_bytes(LENGTH_PREFIX.size))))
    return pickle.loads(pickled, buffers=list(map(receive_bytes, lengths)))


def _is_picklable(error: Exception) -> bool:
    try:
        pickle.loads(pickle.dumps(error))
    except Exception:
        return False
    return True


def _run_worker() -> None:
    """Run a worker's function. A message is `(item,)`, an exception, or None for the end of the items."""
    set_up_runtime()
    with socket.socket(fileno=os.dup(sys.stdin.fileno())) as channel, suppress(ConnectionError):
        input_items = (item for (item,) in iter(lambda: _receive_object(channel), None))
        try:
            function = next(input_items)
            if output_items := function(input_items):
                with closing(output_items):
                    for item in output_items:
                        _send_object(channel, (item,))
        except Exception as error:
            if not _is_picklable(error):
                raise
            _send_object(channel, error)
        else:
            _send_object(channel, None)


if __name__ == "__main__":
    _run_worker()
