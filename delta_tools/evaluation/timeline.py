"""A time series for plotting, downsampled to a bounded number of points."""

from collections.abc import Mapping

import numpy as np

MAX_POINTS = 400


class TimeSeries:
    """A downsampled time series, in which each point is the mean of `bin_size` samples.

    `bin_size` doubles whenever the point count would exceed MAX_POINTS.
    """

    def __init__(self) -> None:
        self.bin_size = 1
        self._names: list[str] = []
        self._sums: list[np.ndarray] = []  # per bin: the sample count, the time sum and the value sums

    def add_sample(self, time_s: float, values: Mapping[str, float]) -> None:
        self._names = list(values)
        row = np.array([1, time_s, *values.values()], float)
        if self._sums and self._sums[-1][0] < self.bin_size:
            self._sums[-1] += row
            return
        if len(self._sums) == MAX_POINTS:
            self._sums = [
                even_bin + odd_bin
                for even_bin, odd_bin in zip(self._sums[::2], self._sums[1::2], strict=True)
            ]
            self.bin_size *= 2
        self._sums.append(row)

    def __len__(self) -> int:
        return len(self._sums)

    def get_points(self) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """Return each bin's mean time in seconds, and its mean values by name."""
        counts, *sums = np.array(self._sums).T
        times, *values = (column_sums / counts for column_sums in sums)
        return times, dict(zip(self._names, values, strict=True))
