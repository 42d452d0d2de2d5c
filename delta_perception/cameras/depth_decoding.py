"""Reads depth from `sensor_msgs/Image`, and from image_transport's `compressedDepth`."""

import struct
from typing import Any

import numpy as np

from delta_perception.cameras.decoding import (
    CorruptImageError,
    decompress_image,
    validate_image_size,
    view_raw_image,
)
from delta_perception.errors import InputError

DEPTH_DTYPES = {"16uc1": "u2", "mono16": "u2", "32fc1": "f4"}
QUANTISATION_HEADER = struct.Struct("<iff")  # a format number, and two terms of the inverse depth
RVL_HEADER = struct.Struct("<II")
RVL_MAX_NIBBLES = 11  # of a 32-bit number


def decode_depth(message: Any) -> np.ndarray:
    """Return `[row, column]`, as `DepthImage` takes it. The caller prefixes errors with the camera."""
    data = np.frombuffer(message.data, np.uint8)
    if not hasattr(message, "encoding"):
        return _decode_compressed_depth(message.format, data)
    if (dtype_code := DEPTH_DTYPES.get(message.encoding.lower())) is None:
        raise InputError(
            f"the depth encoding {message.encoding!r} is not supported. Publish 16UC1 in millimetres or "
            "32FC1 in metres."
        )
    validate_image_size(message.width, message.height)
    return np.require(view_raw_image(message, data, message.height, 1, dtype_code)[..., 0], dtype_code, "A")


def _decode_compressed_depth(image_format: str, data: np.ndarray) -> np.ndarray:
    """Decode the format "ENCODING; compressedDepth CODEC" (CODEC defaults to PNG), or a plain PNG."""
    lowercase_format = image_format.lower()
    has_header = "compresseddepth" in lowercase_format
    payload = data[QUANTISATION_HEADER.size :] if has_header else data
    values = _decode_rvl(payload) if "rvl" in lowercase_format else decompress_image(image_format, payload)
    if values.dtype != np.uint16 or values.ndim != 2:
        raise InputError(
            f"its depth format is {image_format!r}, which does not hold 16-bit depth. Use the raw or the "
            "compressedDepth topic."
        )
    if not (has_header and lowercase_format.startswith("32fc1")):
        return values
    _, scale, offset = QUANTISATION_HEADER.unpack_from(data.data)
    with np.errstate(all="ignore"):
        return np.where(values > 0, scale / (values.astype(np.float32) - offset), 0).astype(np.float32)


def _decode_rvl(data: np.ndarray) -> np.ndarray:
    """Decode RVL (Wilson, 2017): repeated runs of a zero count, a value count and those values' deltas."""
    corrupt_error = CorruptImageError("an RVL depth image is corrupt or truncated. Check the camera's link.")
    if len(data) < RVL_HEADER.size:
        raise corrupt_error
    width, height = RVL_HEADER.unpack_from(data.data)
    validate_image_size(width, height)
    integers = _decode_rvl_integers(data[RVL_HEADER.size :][: 4 * width * height])
    is_delta, runs = np.ones(len(integers), bool), []
    position = pixel_count = 0
    while pixel_count < width * height:
        run = integers[position : position + 2].tolist()
        if len(run) < 2 or not sum(run):
            raise corrupt_error
        is_delta[position : position + 2] = False
        runs += run
        position, pixel_count = position + 2 + run[1], pixel_count + sum(run)
    if position > len(integers) or pixel_count != width * height:
        raise corrupt_error
    zigzag = integers[:position][is_delta[:position]]
    values = np.zeros(pixel_count, np.uint16)
    values[np.repeat(np.arange(len(runs)) % 2 == 1, runs)] = np.cumsum((zigzag >> 1) ^ -(zigzag & 1))
    return values.reshape(height, width)


def _decode_rvl_integers(data: np.ndarray) -> np.ndarray:
    """Decode variable-length integers, least significant nibble first.

    Each nibble holds three data bits and a continuation flag. 32-bit words fill from the most significant
    end.
    """
    big_endian_bytes = data[: len(data) // 4 * 4].reshape(-1, 4)[:, ::-1]
    nibbles = np.stack([big_endian_bytes >> 4, big_endian_bytes & 15], -1).ravel()
    ends = np.flatnonzero(nibbles < 8)
    lengths = np.diff(ends, prepend=-1)
    integers, unfinished = nibbles[ends].astype(np.int64), np.arange(len(ends))
    for offset in range(1, RVL_MAX_NIBBLES):
        unfinished = unfinished[lengths[unfinished] > offset]
        integers[unfinished] = integers[unfinished] << 3 | nibbles[ends[unfinished] - offset] & 7
    return integers
