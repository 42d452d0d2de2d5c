"""Computes the free range on each bearing from the ground frame's origin."""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from bev_fusion.grid import FREE, OCCUPIED, UNKNOWN, Grid

BEARING_COUNT = 720
MAX_RANGE_CELLS = 256
MARGIN_CELLS = 0.25  # keeps a range's endpoint out of the next cell


@dataclass(frozen=True, eq=False)
class ClearingScan:
    """LaserScan fields in the ground frame. For clearing only: a range ends at the first non-free cell."""

    angle_min: float
    angle_increment: float
    range_min: float
    range_max: float
    ranges: np.ndarray  # float32 [bearing]; NaN where the cell at range_min is not free


def compute_scan(grid: Grid, occupancy: np.ndarray, blind_radius_m: float) -> ClearingScan | None:
    """Return each bearing's range of contiguous free cells from `blind_radius_m` outwards.

    Return None if no bearing has a free cell there.
    """
    if not (occupancy == FREE).any():
        return None
    cells, entry_ranges, is_blind = _trace_rays(grid, blind_radius_m)
    values = np.append(occupancy.ravel(), np.int8(UNKNOWN))[cells]
    # A consumer also clears the blind zone, so an obstacle inside it terminates the ray too.
    is_terminal = (values == OCCUPIED) | ((values != FREE) & ~is_blind)
    ranges = entry_ranges[np.arange(BEARING_COUNT), is_terminal.argmax(1)] - np.float32(
        MARGIN_CELLS * grid.cell_size
    )
    ranges[ranges <= blind_radius_m] = np.nan
    if np.isnan(ranges).all():
        return None
    return ClearingScan(
        -math.pi, 2 * math.pi / BEARING_COUNT, blind_radius_m, float(entry_ranges[0, -1]), ranges
    )


@lru_cache(maxsize=1)
def _trace_rays(grid: Grid, blind_radius_m: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return `[bearing, step]` arrays: each crossed cell, its entry range, and its blind-zone flag.

    Cells outside the grid are -1, as is the last step, so that every ray terminates.
    """
    cell_size = grid.cell_size
    max_range_m = math.hypot(max(-grid.x_min, grid.x_max), max(-grid.y_min, grid.y_max))
    line_count = min(math.ceil(max_range_m / cell_size) + 1, MAX_RANGE_CELLS)
    angles = np.linspace(-np.pi, np.pi, BEARING_COUNT, endpoint=False) + 1e-9  # never axis-aligned
    directions = np.stack([np.cos(angles), np.sin(angles)], -1)[:, None]
    to_first_line = np.sign(directions) * (grid.x_min, grid.y_min) % cell_size
    crossings = (to_first_line + cell_size * np.arange(line_count)[:, None]) / abs(directions)
    entry_ranges = np.sort(np.pad(crossings.reshape(BEARING_COUNT, -1), ((0, 0), (1, 0)))).clip(
        max=(line_count - 1) * cell_size
    )
    entry_ranges = entry_ranges[:, : (entry_ranges < entry_ranges[0, -1]).sum(1).max() + 1]
    exit_ranges = np.column_stack([entry_ranges[:, 1:], entry_ranges[:, -1]])
    cells = grid.compute_cell_indices((entry_ranges + exit_ranges)[..., None] / 2 * directions)
    is_beyond_max_range = entry_ranges == entry_ranges[0, -1]
    cells[is_beyond_max_range] = -1
    return cells, entry_ranges.astype(np.float32), (exit_ranges <= blind_radius_m) & ~is_beyond_max_range
