"""Converts between a layer's rows of values and the PixelValues message. Needs no ROS."""

from operator import add
from typing import Any

import numpy as np

from delta_perception.interfaces import Fields

FLOAT_DTYPES = {"float32": "<f4", "float16": "<f2"}
FLOAT_ENCODINGS_BY_SIZE = {4: "float32", 2: "float16"}  # numpy's dtype.name is slow
BITS_ENCODING = "bits"
# Run encoding makes a message far smaller than its tensors, so the message size does not bound their size.
MAX_VALUES = 2**28


def encode_dense_rows(rows: np.ndarray) -> Fields:
    if rows.dtype == bool:
        return {"width": rows.shape[1], "encoding": BITS_ENCODING, "data": np.packbits(rows)}
    encoding, data = _encode_floats(rows)
    return {"width": rows.shape[1], "encoding": encoding, "data": np.frombuffer(data, np.uint8)}


def encode_non_zero_runs(rows: np.ndarray) -> Fields:
    """Encode each row of `rows[pixel, value]` as one run from its first to its last non-zero value.

    An object layer has few rows, for which a loop over bytes is faster than array operations.
    """
    width, item_size, non_zero = rows.shape[1], rows.itemsize, (rows != 0).tobytes()
    encoding, data = _encode_floats(rows)
    starts, lengths, runs = [], [], []
    for row_start in range(0, rows.size, width):
        start, end = (
            non_zero.find(1, row_start, row_start + width),
            non_zero.rfind(1, row_start, row_start + width) + 1,
        )
        if not end:
            start = end = row_start
        starts.append(start - row_start)
        lengths.append(end - start)
        runs.append(data[start * item_size : end * item_size])
    values = {"encoding": encoding, "data": np.frombuffer(b"".join(runs), np.uint8)}
    return {"width": width, "run_starts": starts, "run_lengths": lengths, **values}


def _encode_floats(rows: np.ndarray) -> tuple[str, bytes]:
    encoding = FLOAT_ENCODINGS_BY_SIZE[rows.itemsize]
    return encoding, rows.astype(FLOAT_DTYPES[encoding], copy=False).tobytes()


def decode_rows(values: Any, row_count: int) -> np.ndarray:
    """Decode `values` into a new array of shape `[row_count, width]`.

    Raise ValueError if `values` is malformed, with a clause for the caller to embed in its message.
    """
    value_count = row_count * values.width
    if max(value_count, values.width) > MAX_VALUES:
        raise ValueError(
            f"{row_count} pixels of {values.width} values are over the limit of {MAX_VALUES} values"
        )
    if values.encoding == BITS_ENCODING:
        if len(values.data) != -(-value_count // 8):
            raise ValueError(
                f"a layer's {len(values.data)} bytes of bits do not match its {value_count} values"
            )
        return (
            np.unpackbits(np.frombuffer(values.data, np.uint8), count=value_count)
            .view(bool)
            .reshape(row_count, values.width)
        )
    if values.encoding not in FLOAT_DTYPES:
        raise ValueError(f"the encoding {values.encoding!r} is unknown")
    data = np.frombuffer(values.data, FLOAT_DTYPES[values.encoding])
    if not len(values.run_starts) and not len(values.run_lengths):
        return data.reshape(row_count, values.width).copy()
    starts, lengths = values.run_starts.tolist(), values.run_lengths.tolist()
    is_consistent = len(starts) == len(lengths) == row_count and sum(lengths) == len(data)
    if not is_consistent or max(map(add, starts, lengths)) > values.width:
        raise ValueError(
            f"a layer's runs do not match its pixels and data: {len(starts)} run_starts and {len(lengths)} "
            f"run_lengths that total {sum(lengths)}, for {row_count} pixels of width {values.width} and "
            f"{len(data)} values"
        )
    rows, offset = np.zeros((row_count, values.width), data.dtype), 0
    for row, (start, length) in enumerate(zip(starts, lengths, strict=True)):
        rows[row, start : start + length] = data[offset : offset + length]
        offset += length
    return rows
