"""Gathers the source pixels that selected output pixels read through a window."""

import numpy as np
import torch
from torch import Tensor

from delta_perception.engine.cpu.state import CpuLayerState, PixelIndices
from delta_perception.engine.windows import PADDING, Window


class WindowGather:
    """Gathers the taps of `window`. Where its columns are contiguous, each window row is one copy."""

    def __init__(self, source: CpuLayerState, window: Window) -> None:
        self._source, self._window = source, window
        shape, rows, columns = source.shape, window.rows.taps, window.columns.taps
        # A tap's index is its row's start plus its column. Padding in either gives an index past the end.
        starts = (np.arange(shape.camera_count)[:, None, None] * shape.height + rows) * shape.width
        self._row_starts = np.where(rows == PADDING, shape.pixel_count, starts).reshape(-1, rows.shape[1])
        self._columns = np.where(columns == PADDING, shape.pixel_count, columns)
        self._is_run = (np.diff(self._columns) == 1).all(axis=1)  # by output column
        self._has_runs = window.columns.tap_count > 1 and self._is_run.mean() > 0.5
        self._has_padding = (rows == PADDING).any(axis=1)  # by output row

    def __call__(self, pixels: PixelIndices) -> Tensor:
        """Return the taps of the output `pixels`, `[pixel, tap, channel]`."""
        if self._window.is_identity:
            return self._source.rows.index_select(0, torch.from_numpy(pixels))[:, None]
        row, column = np.divmod(pixels, self._window.columns.size)
        if not self._has_runs:
            return self._gather_taps(row, column)
        taps = self._gather_runs(row, column)
        edge_indices = np.flatnonzero(self._has_padding[row % self._window.rows.size] | ~self._is_run[column])
        if len(edge_indices):
            taps.numpy()[edge_indices] = self._gather_taps(row[edge_indices], column[edge_indices]).numpy()
        return taps

    def _gather_taps(self, row: PixelIndices, column: PixelIndices) -> Tensor:
        source_indices = self._row_starts.take(row, 0)[:, :, None] + self._columns.take(column, 0)[:, None]
        return self._select_entries(self._source.rows, source_indices)

    def _gather_runs(self, row: PixelIndices, column: PixelIndices) -> Tensor:
        """Gather each window row as one contiguous run. Pixels that read padding get invalid values."""
        (row_count, channels), run_length = self._source.rows.shape, self._window.columns.tap_count
        runs = self._source.rows.as_strided(
            (row_count - run_length + 1, run_length * channels), (channels, 1)
        )
        return self._select_entries(runs, self._row_starts.take(row, 0) + self._columns[column, :1])

    def _select_entries(self, table: Tensor, entries: PixelIndices) -> Tensor:
        copied = table.index_select(0, torch.from_numpy(np.minimum(entries.ravel(), len(table) - 1)))
        return copied.view(-1, self._window.tap_count, self._source.shape.channels)
