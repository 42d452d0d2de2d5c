"""The source pixels that each output pixel reads. Every window is separable into rows and columns."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

PADDING = -1


@dataclass(frozen=True, eq=False)
class WindowAxis:
    """`taps[output, k]` is a source coordinate or `PADDING`; it advances by about `stride` per output."""

    taps: NDArray[np.int64]
    source_size: int
    stride: float

    @classmethod
    def create_identity(cls, size: int) -> "WindowAxis":
        return cls(np.arange(size)[:, None], size, 1)

    @classmethod
    def create_broadcast(cls, source_size: int, size: int) -> "WindowAxis":
        """Create an axis that broadcasts the source. `source_size` must be `size` or 1."""
        return cls(np.arange(size)[:, None] % source_size, source_size, source_size / size)

    @classmethod
    def create_sliding(
        cls,
        source_size: int,
        size: int,
        kernel_size: int,
        stride: int,
        padding: int,
        dilation: int,
        input_dilation: int = 1,
    ) -> "WindowAxis":
        """Create a sliding kernel's axis. Source pixels are `input_dilation` apart, with zeros between."""
        position = np.arange(size)[:, None] * stride - padding + np.arange(kernel_size) * dilation
        taps, remainder = np.divmod(position, input_dilation)
        is_valid = (remainder == 0) & (taps >= 0) & (taps < source_size)
        return cls(np.where(is_valid, taps, PADDING), source_size, stride / input_dilation)

    @property
    def size(self) -> int:
        return int(self.taps.shape[0])

    @property
    def tap_count(self) -> int:
        return int(self.taps.shape[1])

    @cached_property
    def is_identity(self) -> bool:
        return np.array_equal(self.taps, np.arange(self.source_size)[:, None])

    @cached_property
    def cache_key(self) -> tuple[int, int, bytes]:
        """A hashable key that is equal for axes with the same taps and source size."""
        return self.source_size, self.tap_count, self.taps.tobytes()

    def replace_padding(self) -> "WindowAxis":
        """Replace each padding tap with a valid tap, which does not affect a maximum or has zero weight."""
        valid_tap = self.taps.max(axis=1, keepdims=True).clip(min=0)
        return WindowAxis(np.where(self.taps == PADDING, valid_tap, self.taps), self.source_size, self.stride)


@dataclass(frozen=True, eq=False)
class Window:
    rows: WindowAxis
    columns: WindowAxis

    @classmethod
    def create_identity(cls, height: int, width: int) -> "Window":
        return cls(WindowAxis.create_identity(height), WindowAxis.create_identity(width))

    @property
    def axes(self) -> tuple[WindowAxis, WindowAxis]:
        return self.rows, self.columns

    @property
    def tap_count(self) -> int:
        return self.rows.tap_count * self.columns.tap_count

    @property
    def is_identity(self) -> bool:
        return self.rows.is_identity and self.columns.is_identity

    def propagate_changes(self, changed: NDArray[np.bool_]) -> NDArray[np.bool_]:
        """Return the output pixels that read a `changed` source pixel. Both are `[camera, row, column]`."""
        for dimension, axis in enumerate(self.axes, start=1):
            if axis.is_identity:
                continue
            padding_mask = np.zeros_like(changed.take([0], dimension))  # selected by the index PADDING
            source = np.concatenate([changed, padding_mask], dimension)
            changed = np.logical_or.reduce(source.take(axis.taps.T, dimension), dimension)
        return changed
