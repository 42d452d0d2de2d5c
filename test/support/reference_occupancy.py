"""Scores a grid by counting measured points per cell. It shares no geometry code with the packages."""

from typing import NamedTuple

import numpy as np

FLOOR_TOLERANCE_M, OBSTACLE_BAND_M = 0.05, (0.1, 2.0)


class ReferenceCounts(NamedTuple):
    obstacle_cells: int
    false_free_cells: int
    floor_cells: int
    true_free_cells: int


def unproject_depth(metres, calibration):
    """Return world points `[point, 3]` for a pinhole camera, given its `calibration.json` entry."""
    rows, columns = np.nonzero(metres)
    pixels = np.stack([columns, rows, np.ones(len(rows))]) * metres[rows, columns]
    pose = np.array(calibration["T_world_camera"])
    return (pose[:3, :3] @ np.linalg.solve(calibration["K"], pixels)).T + pose[:3, 3]


def compare_grid_with_reference(result, points, min_floor_points=10):
    """Count the reference obstacle and floor cells of `points`, and those that `result` marks as free."""
    grid = result.grid
    extent = (grid.y_min, grid.y_max), (grid.x_min, grid.x_max)

    def count_points(mask):
        return np.histogram2d(points[mask, 1], points[mask, 0], result.occupancy.shape, extent)[0]

    height, is_free = points[:, 2], result.occupancy == 0
    band_counts = count_points((height >= OBSTACLE_BAND_M[0]) & (height <= OBSTACLE_BAND_M[1]))
    obstacle, floor = (
        band_counts >= 3,
        (count_points(abs(height) <= FLOOR_TOLERANCE_M) >= min_floor_points) & (band_counts == 0),
    )
    return ReferenceCounts(
        *(int(cells.sum()) for cells in (obstacle, obstacle & is_free, floor, floor & is_free))
    )
