"""Evaluates bags in parallel, with one process per bag so that a crash affects no other result."""

import os
import signal
import sys
import traceback
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor, as_completed
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Event

from delta_perception.errors import InputError
from delta_tools.evaluation.bag_evaluation import BagEvaluation, evaluate_bag
from delta_tools.evaluation.request import EvaluationRequest
from delta_tools.worker_process import WorkerExitError, WorkerProcess, exit_on_disconnect

CONNECT_TIMEOUT_S = 10
CANCEL_POLL_INTERVAL_S = 0.1

IndexedEvaluations = Generator[tuple[int, BagEvaluation], None, None]


def evaluate_bags_locally(requests: Sequence[EvaluationRequest], jobs: int) -> IndexedEvaluations:
    """Yield each request's index and result as it completes, running `jobs` processes at a time."""
    thread_count = max(1, len(os.sched_getaffinity(0)) // jobs)
    cancelled = Event()
    pool = ThreadPoolExecutor(jobs)
    try:
        futures = {
            pool.submit(_evaluate_bag_in_subprocess, request, cancelled, thread_count): i
            for i, request in enumerate(requests)
        }
        for future in as_completed(futures):
            yield futures[future], future.result()
    finally:
        cancelled.set()
        pool.shutdown(cancel_futures=True)


def evaluate_bags_on_cluster(requests: Sequence[EvaluationRequest], address: str) -> IndexedEvaluations:
    """Yield each request's index and result from the Dask scheduler at `address`.

    Each Dask worker evaluates one bag per thread.
    """
    try:
        import distributed
    except ImportError as error:
        raise InputError("--scheduler needs Dask. Run `pip install 'delta_perception[dask]'`.") from error
    try:
        client = distributed.Client(address, timeout=CONNECT_TIMEOUT_S, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(
            f"No Dask scheduler answers at {address} ({error}). Give its address, such as tcp://HOST:8786."
        ) from error
    with client:
        if not client.nthreads():
            print(f"Waiting for a worker to join {address}.", file=sys.stderr)
        futures = {
            client.submit(_evaluate_bag_on_dask_worker, request, pure=False): i
            for i, request in enumerate(requests)
        }
        for future in distributed.as_completed(futures, loop=client.loop):
            index = futures[future]
            try:
                result = future.result()
            except Exception as error:  # a worker that dies, or that lacks this package
                result = BagEvaluation.from_error(requests[index], f"The cluster could not run it: {error!r}")
            yield index, result


def _evaluate_bag_on_dask_worker(request: EvaluationRequest) -> BagEvaluation:
    from distributed import get_worker

    thread_count = max(1, len(os.sched_getaffinity(0)) // get_worker().state.nthreads)
    return _evaluate_bag_in_subprocess(request, Event(), thread_count)


def _evaluate_bag_in_subprocess(
    request: EvaluationRequest, cancelled: Event, thread_count: int
) -> BagEvaluation:
    """Evaluate `request` in a worker process, which is killed when `cancelled` is set."""
    with TemporaryDirectory(prefix="delta_perception_evaluate_") as directory:
        environment = {
            "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(thread_count)),
            "TMPDIR": directory,
        }
        log_path = Path(directory, "log")
        with WorkerProcess(
            partial(_evaluate_request, request), "evaluates a bag", environment=environment, log=log_path
        ) as worker:
            while not worker.wait_for_output(CANCEL_POLL_INTERVAL_S):
                if cancelled.is_set():
                    raise CancelledError
            try:
                [evaluation] = worker.wait_for_exit()
            except WorkerExitError:
                status, error_text = worker.process.wait(), worker.read_output()
            except (InputError, OSError) as error:
                return BagEvaluation.from_error(request, error)
            except Exception as error:
                status, error_text = 1, "".join(traceback.format_exception_only(error))
            else:
                return evaluation
    last_line = error_text.strip().rpartition("\n")[2]
    cause = f"was ended by {signal.Signals(-status).name}" if status < 0 else f"failed ({last_line})"
    return BagEvaluation.from_error(request, f"Its process {cause}. If memory ran out, use fewer --jobs.")


def _evaluate_request(
    request: EvaluationRequest, _input_items: Iterator[object]
) -> Generator[BagEvaluation, None, None]:
    exit_on_disconnect()
    yield evaluate_bag(request)
