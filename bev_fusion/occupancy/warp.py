"""Resamples grids under planar rigid transforms."""

import math

import cv2
import numpy as np

from bev_fusion.grid import FREE, UNKNOWN, Grid
from delta_perception.geometry.odometry import Odometry


def warp_mask(
    mask: np.ndarray, grid: Grid, current_from_previous: np.ndarray, interpolation: int
) -> np.ndarray:
    """Move the bool `[row, column]` mask within `grid`. The transform is 3 x 3, in metres.

    With cv2.INTER_LINEAR, every cell that a set cell overlaps is set.
    """
    ground_from_index = _build_index_transform(grid, grid.cell_size / 2)
    matrix = np.linalg.solve(ground_from_index, current_from_previous @ ground_from_index)
    return _resample(mask.view(np.uint8) * np.uint8(255), matrix, grid.shape, interpolation) > 0


def warp_grid_to_odom(grid: Grid, cells: np.ndarray, odometry: Odometry) -> tuple[Grid, np.ndarray]:
    """Resample int8 `cells` along the odometry frame's axes, since most consumers ignore orientation.

    The new grid keeps its size as the robot rotates, and its cells stay fixed in that frame. A cell takes the
    maximum of the samples at its centre and corners, and is free only if all five are. Every cell of `grid`
    contains one of those points, so no obstacle is lost.
    """
    size, side = grid.cell_size, math.ceil(math.hypot(grid.columns, grid.rows)) + 2
    fixed_from_ground = odometry.fixed_from_ground
    centre = fixed_from_ground @ ((grid.x_min + grid.x_max) / 2, (grid.y_min + grid.y_max) / 2, 1)
    x_min, y_min = (size * np.round(centre[:2] / size - side / 2)).tolist()
    target = Grid(x_min, y_min, size, side, side, grid.z + odometry.z)
    index_from_fixed = np.linalg.inv(_build_index_transform(grid, size / 2)) @ np.linalg.inv(
        fixed_from_ground
    )

    def sample_cells(offset_m: float, count: int) -> np.ndarray:
        matrix = index_from_fixed @ _build_index_transform(target, offset_m)
        flags = cv2.INTER_NEAREST | cv2.WARP_INVERSE_MAP
        return _resample(cells.view(np.uint8), matrix, (count, count), flags, UNKNOWN % 256).view(np.int8)

    centres, corners = sample_cells(size / 2, side), sample_cells(0, side + 1)
    samples = centres, corners[1:, 1:], corners[1:, :-1], corners[:-1, 1:], corners[:-1, :-1]
    maximum = np.max(samples, 0)
    return target, np.where(maximum > FREE, maximum, np.min(samples, 0))


def _build_index_transform(grid: Grid, offset_m: float) -> np.ndarray:
    """Return the 3 x 3 transform from (column, row, 1) to the point `offset_m` from that cell's corner."""
    size = grid.cell_size
    return np.array([[size, 0, grid.x_min + offset_m], [0, size, grid.y_min + offset_m], [0, 0, 1]])


def _resample(
    cells: np.ndarray, matrix: np.ndarray, shape: tuple[int, int], flags: int, border_value: int = 0
) -> np.ndarray:
    return cv2.warpAffine(cells, matrix[:2], shape[::-1], flags=flags, borderValue=(border_value,))
