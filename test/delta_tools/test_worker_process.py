import signal

import pytest

from delta_tools.worker_process import WorkerExitError, WorkerProcess, exit_on_disconnect


def double_items(input_items):
    return (2 * item for item in input_items)


def raise_unpicklable_error(input_items):
    raise ValueError("invalid callback", lambda: None)


def block_until_killed(input_items):
    if next(input_items):
        exit_on_disconnect()
    yield "started"
    signal.pause()


def test_items_are_transferred_in_both_directions():
    with WorkerProcess(double_items, "doubles items") as worker:
        worker.send_item(1)
        worker.send_item("a")
        worker.close_input()
        assert worker.wait_for_exit() == [2, "aa"]


def test_an_unpicklable_exception_is_logged(tmp_path):
    with WorkerProcess(raise_unpicklable_error, "fails", log=tmp_path / "log") as worker:
        with pytest.raises(WorkerExitError, match="The process that fails ended with status 1"):
            worker.wait_for_exit()
        assert "invalid callback" in worker.read_output().splitlines()[-1]


@pytest.mark.parametrize(
    ("exits_on_disconnect", "stop_timeout_s", "expected_exit_code"),
    [(True, 60, 1), (False, 0, -signal.SIGKILL)],
)
def test_stop_terminates_a_blocked_worker(exits_on_disconnect, stop_timeout_s, expected_exit_code):
    with WorkerProcess(block_until_killed, "blocks", stop_timeout_s=stop_timeout_s) as worker:
        worker.send_item(exits_on_disconnect)
        assert next(worker.receive_items()) == "started"
        assert worker.stop() == expected_exit_code
