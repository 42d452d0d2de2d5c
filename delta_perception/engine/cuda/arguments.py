"""ctypes mirrors of the structs that the `.cuh` files declare."""

from ctypes import Structure, c_float, c_int, c_uint, c_void_p
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from delta_perception.engine.windows import PADDING, WindowAxis

KERNEL_DIRECTORY = Path(__file__).parent
WARP_SIZE = 32
CHUNK_CHANNELS = 8
CHANNEL_TILE_SIZE = 64
MAX_LINKS = 4
_ROUNDING_MARGIN = 0.01  # exceeds a coordinate's fp32 rounding error, so no range is too short


def declare_fields(**types: Any) -> list[tuple[str, Any]]:
    return list(types.items())


def get_address(tensor: Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()


def divide_round_up(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


class FastDivisor(Structure):
    """Integer division by a constant, as a multiplication and a shift."""

    _fields_ = declare_fields(value=c_int, multiplier=c_uint, shift=c_uint)

    @classmethod
    def from_value(cls, value: int) -> "FastDivisor":
        """Return the divisor for `value`. Quotients are exact for dividends below 2**31."""
        shift = (value - 1).bit_length()
        return cls(value, (1 << 32) * ((1 << shift) - value) // value + 1, shift)


class GridDivisors(Structure):
    _fields_ = declare_fields(height=FastDivisor, width=FastDivisor)

    @classmethod
    def from_size(cls, height: int, width: int) -> "GridDivisors":
        return cls(FastDivisor.from_value(height), FastDivisor.from_value(width))


class ReceptiveField(Structure):
    """Maps a coordinate on one axis to the range of dependent coordinates in another image."""

    _fields_ = declare_fields(
        scale=c_float, low=c_float, high=c_float, step=c_int, max_count=c_int, size=c_int
    )

    @classmethod
    def build_reader_mapping(cls, axis: WindowAxis) -> "ReceptiveField":
        """Map a source coordinate to a superset of the output coordinates that read it."""
        outputs, sources = _list_tap_pairs(axis)
        return cls._from_pairs(sources, outputs, 1 / axis.stride, axis.size)

    @classmethod
    def build_source_mapping(cls, axis: WindowAxis) -> "ReceptiveField":
        """Map an output coordinate to a superset of the source coordinates that it reads."""
        return cls._from_pairs(*_list_tap_pairs(axis), axis.stride, axis.source_size)

    @classmethod
    def _from_pairs(cls, starts: np.ndarray, ends: np.ndarray, scale: float, size: int) -> "ReceptiveField":
        if len(starts) == 0:
            return cls(0, 0, -1, 1, 0, size)
        offsets = ends - starts * scale
        low, high = offsets.min(), offsets.max()
        step = max(1, int(np.gcd.reduce((offsets - low).astype(int)))) if scale == int(scale) else 1
        return cls(
            scale,
            low - _ROUNDING_MARGIN,
            high + _ROUNDING_MARGIN,
            step,
            int((high - low + 4 * _ROUNDING_MARGIN) // step) + 1,
            size,
        )


def _list_tap_pairs(axis: WindowAxis) -> tuple[np.ndarray, np.ndarray]:
    outputs, taps = np.nonzero(axis.taps != PADDING)
    return outputs, axis.taps[outputs, taps]


class PixelListArguments(Structure):
    _fields_ = declare_fields(stamps=c_void_p, pixels=c_void_p, count=c_void_p)


class ReaderLink(Structure):
    _fields_ = declare_fields(list=PixelListArguments, rows=ReceptiveField, columns=ReceptiveField)


class ActivationArguments(Structure):
    _fields_ = declare_fields(min_value=c_float, max_value=c_float, negative_slope=c_float)


class LayerArguments(Structure):
    _fields_ = declare_fields(
        state=c_void_p,
        pixel_list=c_void_p,
        pixel_list_length=c_void_p,
        thresholds=c_void_p,
        change_stamps=c_void_p,
        frame=c_void_p,
        grid=GridDivisors,
        pixel_count=c_int,
        channel_count=c_int,
        activation=ActivationArguments,
        same_pixel_link_count=c_int,
        link_count=c_int,
        links=ReaderLink * MAX_LINKS,
    )

    def replace_fields(self, **changes: Any) -> "LayerArguments":
        arguments = LayerArguments.from_buffer_copy(self)
        for name, value in changes.items():
            setattr(arguments, name, value)
        return arguments
