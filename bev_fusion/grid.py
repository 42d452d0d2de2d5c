"""The bird's-eye-view grid."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from delta_perception.errors import InputError

UNKNOWN, FREE, OCCUPIED = -1, 0, 100  # a cell's values, as in an OccupancyGrid
MAX_CELLS = 4_000_000
MIN_DEFAULT_CELL_M = 0.1
TARGET_CELL_COUNT = 160_000


@dataclass(frozen=True)
class Grid:
    """A grid of square cells. Arrays are `[row, column]`, along y and x respectively, as in an OccupancyGrid.

    `(x_min, y_min)` is the outer corner of cell (0, 0), and `z` the ground's height in the ground frame.
    """

    x_min: float
    y_min: float
    cell_size: float
    columns: int
    rows: int
    z: float = 0.0

    @classmethod
    def from_area(cls, area: Sequence[float], cell_size: float = 0.0, z: float = 0.0) -> "Grid":
        """Cover `area` (x_min, x_max, y_min, y_max in metres). A `cell_size` of 0 is derived from it."""
        x_min, x_max, y_min, y_max = area
        width, depth = x_max - x_min, y_max - y_min
        if not cell_size:
            size_multiple = min(math.sqrt(width * depth / TARGET_CELL_COUNT) / MIN_DEFAULT_CELL_M, 5)
            cell_size = round(max(1, math.ceil(size_multiple - 1e-6)) * MIN_DEFAULT_CELL_M, 6)
        if max(width / cell_size, 1) * max(depth / cell_size, 1) > MAX_CELLS:
            raise InputError(
                f"An area of {width:g} m by {depth:g} m in cells of {cell_size:g} m is over the limit of "
                f"{MAX_CELLS:,} cells. Set a smaller area (in metres) or a larger cell_size_m."
            )
        columns, rows = (max(1, math.ceil(side / cell_size - 1e-6)) for side in (width, depth))
        return cls(x_min, y_min, cell_size, columns, rows, z)

    @property
    def x_max(self) -> float:
        return self.x_min + self.columns * self.cell_size

    @property
    def y_max(self) -> float:
        return self.y_min + self.rows * self.cell_size

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows, self.columns

    def compute_cell_centres(self, cells: np.ndarray) -> np.ndarray:
        """Convert cell indices `row * columns + column` to x and y, `[..., 2]`."""
        row, column = np.divmod(cells, self.columns)
        return (np.stack([column, row], -1) + 0.5) * self.cell_size + (self.x_min, self.y_min)

    def compute_cell_indices(self, points: np.ndarray) -> np.ndarray:
        """Convert x and y, `[..., 2]`, to cell indices; -1 outside the grid."""
        column = np.floor((points[..., 0] - self.x_min) / self.cell_size).astype(np.int64)
        row = np.floor((points[..., 1] - self.y_min) / self.cell_size).astype(np.int64)
        is_inside = (column >= 0) & (column < self.columns) & (row >= 0) & (row < self.rows)
        return np.where(is_inside, row * self.columns + column, -1)
