import os
from functools import partial
from itertools import count, islice
from pathlib import Path

import numpy as np
import pytest

from delta_perception.errors import InputError
from delta_tools.pipelining import read_items_in_subprocess, write_items_in_subprocess
from delta_tools.replay.outputs import open_outputs


def generate_arrays(on_exhausted):
    yield from (np.full((size, 300), size) for size in (1, 3000))
    on_exhausted()


def raise_input_error():
    raise InputError("The bag is corrupt.")


def count_until_closed(marker_path):
    try:
        yield from count()
    finally:
        Path(marker_path).touch()


@pytest.mark.parametrize(
    ("on_exhausted", "error", "message"),
    [(raise_input_error, InputError, "corrupt"), (partial(os._exit, 7), OSError, "status 7")],
)
def test_items_are_received_intact_before_the_reader_error(on_exhausted, error, message):
    items = read_items_in_subprocess(partial(generate_arrays, on_exhausted))
    for size in (1, 3000):
        np.testing.assert_array_equal(next(items), np.full((size, 300), size))
    with pytest.raises(error, match=message):
        next(items)


def test_closing_the_reader_early_runs_its_cleanup(tmp_path):
    items = read_items_in_subprocess(partial(count_until_closed, tmp_path / "closed"))
    assert list(islice(items, 3)) == [0, 1, 2]
    items.close()
    assert (tmp_path / "closed").exists()


@pytest.mark.parametrize("item_count", [0, 50])
def test_writer_process_exception_is_raised_in_the_caller(tmp_path, item_count):
    open_writer = partial(open_outputs, tmp_path / "absent", [], preview=False)
    with (
        pytest.raises(FileNotFoundError, match=r"detections\.csv"),
        write_items_in_subprocess(open_writer, queue_size=2) as write,
    ):
        list(map(write, [bytes(10**6)] * item_count))


def test_abnormal_writer_process_exit_raises_an_error():
    with (
        pytest.raises(OSError, match="status 7"),
        write_items_in_subprocess(partial(os._exit, 7), queue_size=2) as write,
    ):
        write(1)
