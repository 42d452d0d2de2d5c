import os
import shutil
import signal
import socket
from concurrent.futures import CancelledError
from threading import Event
from types import SimpleNamespace

import pytest

from delta_tools.evaluation import parallel


def evaluate_or_crash(request, input_items):
    """Run in the worker process. The bag `crash` simulates the out-of-memory killer."""
    if request.bag.name == "crash":
        os.kill(os.getpid(), signal.SIGKILL)
    return parallel._evaluate_request(request, input_items)


def raise_key_error(request, input_items):
    raise KeyError("front")


def block_until_killed(request, input_items):
    signal.pause()


def test_unexpected_exception_is_reported_for_its_bag(monkeypatch):
    monkeypatch.setattr(parallel, "_evaluate_request", raise_key_error)
    [(_, evaluation)] = parallel.evaluate_bags_locally([SimpleNamespace(bag="bag")], jobs=1)
    assert "Its process failed (KeyError: 'front')" in evaluation.report["error"]


def test_cancellation_kills_worker(monkeypatch):
    monkeypatch.setattr(parallel, "_evaluate_request", block_until_killed)
    cancelled = Event()
    cancelled.set()
    with pytest.raises(CancelledError):
        parallel._evaluate_bag_in_subprocess(None, cancelled, thread_count=1)


def test_missing_bag_and_worker_crash_do_not_affect_other_results(
    evaluate_command, bag, detections_csv, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(parallel, "_evaluate_request", evaluate_or_crash)
    shutil.copy(detections_csv, tmp_path / "bag.csv")
    bags = [tmp_path / "crash", bag, tmp_path / "absent"]
    status, report = evaluate_command(
        *bags, "--labels", tmp_path / "{name}.csv", "--jobs", 2, "--min", "moda=1"
    )
    crashed_report, scored_report, missing_report = report["bags"]
    assert (status, report["passed"], scored_report["passed"], report["all_bags"]["moda"]) == (
        1,
        False,
        True,
        1,
    )
    assert "SIGKILL" in crashed_report["error"]
    assert "There is no bag" in missing_report["error"]
    assert capsys.readouterr().err.count("was not scored") == 2
    assert "There is no bag" in (tmp_path / "out" / "report.html").read_text()


def test_dask_cluster_gives_same_metrics(evaluate_command, bag, detections_csv, tmp_path):
    distributed = pytest.importorskip("distributed")
    options = {"host": "127.0.0.1", "protocol": "tcp", "dashboard_address": None, "processes": False}
    with distributed.LocalCluster(n_workers=1, threads_per_worker=2, **options) as cluster:
        address = cluster.scheduler_address
        status, report = evaluate_command(
            tmp_path / "absent", bag, "--labels", detections_csv, "--scheduler", address
        )
    missing_report, scored_report = report["bags"]
    assert (status, scored_report["figures"]["moda"], scored_report["frame_sets"]) == (1, 1, 4)
    assert "There is no bag" in missing_report["error"]


def test_unresponsive_scheduler_is_named_in_error(evaluate_command, bag, monkeypatch):
    pytest.importorskip("distributed")
    monkeypatch.setattr(parallel, "CONNECT_TIMEOUT_S", 0.3)
    with socket.socket() as unresponsive_socket:
        unresponsive_socket.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{unresponsive_socket.getsockname()[1]}"
        assert f"No Dask scheduler answers at {address}" in evaluate_command(bag, "--scheduler", address)[0]
