"""Rasterizes the footprints of detections onto the grid."""

from collections.abc import Sequence

import numpy as np

from bev_fusion.grid import Grid
from bev_fusion.result import UNKNOWN, Detection


def draw_footprints(grid: Grid, detections: Sequence[Detection]) -> np.ndarray:
    """Return int8 `[row, column]`: the top score, 1 to 100, of the boxes that overlap a cell, or UNKNOWN."""
    scores = np.full(grid.shape, UNKNOWN, np.int8)
    if not detections:
        return scores
    boxes = np.array(
        [
            (detection.x, detection.y, detection.length, detection.width, detection.yaw, detection.score)
            for detection in detections
        ]
    ).T
    # In cells, with cell centres at integer coordinates.
    x, y = (boxes[0] - grid.x_min) / grid.cell_size - 0.5, (boxes[1] - grid.y_min) / grid.cell_size - 0.5
    half_length, half_width = boxes[2:4] / (2 * grid.cell_size)
    cos, sin = np.cos(boxes[4]), np.sin(boxes[4]) + 1e-30  # neither is ever exactly zero
    extent_x, extent_y = (
        half_length * abs(a) + half_width * abs(b) + 0.5 for a, b in ((cos, sin), (sin, cos))
    )
    rows, box_index = _enumerate_intervals(y - extent_y, y + extent_y, grid.rows)

    # On each row, a box is the intersection of three x intervals: from its length, width and x extent.
    offset_y, cos, sin = rows - y[box_index], cos[box_index], sin[box_index]
    margin = (abs(cos) + abs(sin)) / 2
    centres = np.stack([-offset_y * sin / cos, offset_y * cos / sin, 0 * offset_y]) + x[box_index]
    half_spans = np.stack(
        [
            (half_length[box_index] + margin) / abs(cos),
            (half_width[box_index] + margin) / abs(sin),
            extent_x[box_index],
        ]
    )
    columns, span_index = _enumerate_intervals(
        (centres - half_spans).max(0), (centres + half_spans).min(0), grid.columns
    )
    values = np.maximum((100 * boxes[5]).round(), 1).astype(np.int8)[box_index]
    np.maximum.at(scores.ravel(), (rows * grid.columns)[span_index] + columns, values[span_index])
    return scores


def _enumerate_intervals(low: np.ndarray, high: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the integers in [0, `count`) strictly inside each interval, and each one's interval index."""
    first = (np.floor(low) + 1).clip(0, count).astype(int)
    lengths = np.maximum(np.ceil(high).clip(0, count).astype(int) - first, 0)
    interval_index = np.arange(len(first)).repeat(lengths)
    return np.arange(len(interval_index)) + (first - lengths.cumsum() + lengths)[
        interval_index
    ], interval_index
