"""Scores an occupancy grid against ground truth, by range from the nearest camera."""

from functools import lru_cache, reduce
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from bev_fusion.grid import FREE, OCCUPIED, UNKNOWN, Grid
from bev_fusion.result import FusionResult
from delta_tools.evaluation.summary_metrics import compute_ratio

STATES = (UNKNOWN, FREE, OCCUPIED)  # in the order of the confusion matrix's rows and columns
RANGES_M = (0, 2, 5, 10, 20, 40)
# The thresholds of Nav2's map server, for grids that hold probabilities.
FREE_THRESHOLD, OCCUPIED_THRESHOLD = 25, 65


class CellErrors(NamedTuple):
    """Boolean `[row, column]` masks of the misclassified cells."""

    wrongly_free: np.ndarray
    missed: np.ndarray  # occupied, and reported as unknown
    wrongly_occupied: np.ndarray


def to_cell_states(values: np.ndarray) -> np.ndarray:
    """Convert OccupancyGrid values to FREE, OCCUPIED or UNKNOWN."""
    is_free = (values >= 0) & (values <= FREE_THRESHOLD)
    return _encode_states(is_free, values >= OCCUPIED_THRESHOLD)


def rasterize_points(
    grid: Grid, points: np.ndarray, band_m: tuple[float, float], min_points: int
) -> np.ndarray:
    """Return the cell states `[row, column]` for `points` `[point, 3]` in the ground frame.

    A cell is occupied if at least `min_points` lie in the height band `band_m`. It is free if none does, and
    at least `min_points` lie on the floor.
    """
    low, high = band_m
    points = points[np.isfinite(points @ np.ones(3))]
    cells, heights = grid.compute_cell_indices(points), points[:, 2] - grid.z

    def count_points(mask: np.ndarray) -> np.ndarray:
        return np.bincount(cells[mask & (cells >= 0)], minlength=grid.rows * grid.columns).reshape(grid.shape)

    band_counts, floor_counts = (
        count_points((heights >= low) & (heights <= high)),
        count_points(abs(heights) < low),
    )
    is_free = (floor_counts >= min_points) & (band_counts == 0)
    return _encode_states(is_free, band_counts >= min_points)


def _encode_states(is_free: np.ndarray, is_occupied: np.ndarray) -> np.ndarray:
    """Convert two disjoint masks to int8 cell values. A cell in neither mask is UNKNOWN."""
    return is_free * np.int8(FREE - UNKNOWN) + is_occupied * np.int8(OCCUPIED - UNKNOWN) + np.int8(UNKNOWN)


def _get_state_indices(states: np.ndarray) -> np.ndarray:
    """Return each cell's index in STATES, as uint8."""
    return (states != UNKNOWN).view(np.uint8) + (states == OCCUPIED).view(np.uint8)


class OccupancyMetrics:
    """Accumulates a confusion matrix of cell states for each range band.

    Cells that are outside camera coverage and predicted unknown are excluded. So are cells with unknown
    ground truth, unless `is_complete`: then predicting them occupied is an error.
    """

    def __init__(self, *, is_complete: bool = False) -> None:
        self._is_complete = is_complete
        self._confusion = np.zeros((len(RANGES_M), 3, 3), np.int64)  # [range, true state, predicted state]

    def add_frame(
        self,
        result: FusionResult,
        ground_truth: np.ndarray,
        camera_positions: tuple[tuple[float, float], ...],
    ) -> CellErrors:
        """Score `result` against `ground_truth`. `camera_positions` are (x, y) in the ground frame."""
        predicted = to_cell_states(result.occupancy)
        is_scored = (result.coverage > 0) | (predicted != UNKNOWN)
        if not self._is_complete:
            is_scored &= ground_truth != UNKNOWN
        confusion_indices = (
            _compute_range_bands(result.grid, camera_positions) * 9
            + _get_state_indices(ground_truth) * 3
            + _get_state_indices(predicted)
        )
        self._confusion += np.bincount(confusion_indices[is_scored], minlength=self._confusion.size).reshape(
            self._confusion.shape
        )
        is_occupied = is_scored & (ground_truth == OCCUPIED)
        return CellErrors(
            is_occupied & (predicted == FREE),
            is_occupied & (predicted == UNKNOWN),
            is_scored & (predicted == OCCUPIED) & ~is_occupied,
        )

    def get_summary(self) -> dict[str, Any]:
        by_range = [
            {"from_m": from_m, "to_m": to_m, **_compute_scores(confusion)}
            for (from_m, to_m), confusion in zip(pairwise((*RANGES_M, None)), self._confusion, strict=True)
            if confusion.any()
        ]
        return _compute_scores(self._confusion.sum(axis=0)) | {"by_range": by_range}


def _compute_scores(confusion: np.ndarray) -> dict[str, Any]:
    true_counts, predicted_counts = confusion.sum(axis=1), confusion.sum(axis=0)
    free, occupied = STATES.index(FREE), STATES.index(OCCUPIED)

    def compute_iou(index: int) -> float | None:
        return compute_ratio(
            confusion[index, index], true_counts[index] + predicted_counts[index] - confusion[index, index]
        )

    return {
        "occupied_cells": int(true_counts[occupied]),
        "free_cells": int(true_counts[free]),
        "false_free_cells": int(confusion[occupied, free]),
        "occupancy_iou": compute_iou(occupied),
        "free_iou": compute_iou(free),
        "false_free_rate": compute_ratio(confusion[occupied, free], true_counts[occupied]),
        "free_recall": compute_ratio(confusion[free, free], true_counts[free]),
    }


@lru_cache(maxsize=4)
def _compute_range_bands(grid: Grid, camera_positions: tuple[tuple[float, float], ...]) -> np.ndarray:
    x = grid.x_min + (np.arange(grid.columns) + 0.5) * grid.cell_size
    y = grid.y_min + (np.arange(grid.rows)[:, None] + 0.5) * grid.cell_size
    squared_range = reduce(
        np.minimum, ((x - camera_x) ** 2 + (y - camera_y) ** 2 for camera_x, camera_y in camera_positions)
    )
    return reduce(np.add, ((squared_range >= range_m**2).view(np.uint8) for range_m in RANGES_M[1:]))
