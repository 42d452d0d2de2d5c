"""Runs reading, decoding and writing concurrently with the main thread, in order and in bounded memory.

An exception in a worker thread or process is raised in the caller, at the item that caused it.
"""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, closing, contextmanager
from functools import partial
from itertools import islice, repeat

from delta_tools.worker_process import WorkerProcess

READER_STOP_TIMEOUT_S = 5


def map_items_in_threads[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], *, thread_count: int, queue_size: int
) -> Generator[Result, None, None]:
    """Yield `function(item)` for each item in order, computing up to `queue_size` results ahead."""
    pool = ThreadPoolExecutor(thread_count)
    pending: deque[Future[Result]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > queue_size:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def prefetch_items[Item](items: Iterator[Item], *, queue_size: int) -> Generator[Item, None, None]:
    """Yield `items`, reading up to `queue_size` of them ahead on another thread."""
    with closing(
        map_items_in_threads(
            lambda _: list(islice(items, 1)), repeat(None), thread_count=1, queue_size=queue_size
        )
    ) as batches:
        for batch in batches:
            if not batch:
                return
            yield batch[0]


@contextmanager
def write_items_in_thread[Item](
    write: Callable[[Item], None], *, queue_size: int
) -> Iterator[Callable[[Item], None]]:
    """Yield a function that queues an item for `write`. The queue is flushed when the block ends."""
    pool = ThreadPoolExecutor(1)
    pending: deque[Future[None]] = deque()

    def enqueue_item(item: Item) -> None:
        pending.append(pool.submit(write, item))
        if len(pending) > queue_size:
            pending.popleft().result()

    try:
        yield enqueue_item
        while pending:
            pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def read_items_in_subprocess[Item](
    make_items: Callable[[], Generator[Item, None, None]],
) -> Generator[Item, None, None]:
    """Yield the items of `make_items()`, which runs in a worker process so that it does not hold the GIL.

    `make_items`, its items and its exception are pickled.
    """
    function = partial(_read_items, make_items)
    with WorkerProcess(
        function, "reads the input", stop_timeout_s=READER_STOP_TIMEOUT_S, new_session=True
    ) as worker:
        yield from worker.receive_items()


@contextmanager
def write_items_in_subprocess[Item](
    open_writer: Callable[[], AbstractContextManager[Callable[[Item], None]]], *, queue_size: int
) -> Iterator[Callable[[Item], None]]:
    """Yield a function that queues an item for the writer that `open_writer` opens in a worker process.

    Use it for a writer that holds the GIL. `open_writer` and the items are pickled.
    """
    with WorkerProcess(partial(_write_items, open_writer), "writes the results", new_session=True) as worker:
        with write_items_in_thread(worker.send_item, queue_size=queue_size) as enqueue_item:
            yield enqueue_item
        worker.close_input()
        worker.wait_for_exit()


def _read_items[Item](
    make_items: Callable[[], Generator[Item, None, None]], _input_items: Iterator[object]
) -> Generator[Item, None, None]:
    return make_items()


def _write_items[Item](
    open_writer: Callable[[], AbstractContextManager[Callable[[Item], None]]], items: Iterator[Item]
) -> None:
    with open_writer() as write:
        for item in items:
            write(item)
