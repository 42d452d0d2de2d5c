"""Builds object layers: each object gets a pixel of its camera's polar grid and a range distribution."""

import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import torch

from delta_perception.cameras.camera import RectifiedCamera
from delta_perception.cameras.rig import MAX_CAMERAS
from delta_perception.features import OBJECT_CHANNELS, OBJECT_LAYER_NAME, Frustum, SparseLayer

RANGE_BIN_M = 0.2
POLAR_GRID_ROWS = 2
MIN_POLAR_GRID_COLUMNS = 64
TRUNCATION_SIGMAS = 3


def build_polar_grid(camera: RectifiedCamera, max_range: float) -> Frustum:
    """Return the bearings and ranges that cover the view of `camera`, at most `RANGE_BIN_M` apart."""
    offsets = camera.compute_ground_outline(max_range) - camera.position[:2]
    grid_range = min(float(np.hypot(*offsets.T).max()) + 1, max_range)
    bearings = (np.arctan2(offsets[:, 1], offsets[:, 0]) - camera.heading_rad + np.pi) % (2 * np.pi) - np.pi
    min_bearing, max_bearing = float(bearings.min()), float(bearings.max())
    if max_bearing - min_bearing > np.pi:
        min_bearing, max_bearing = -np.pi, np.pi
    columns = max(math.ceil((max_bearing - min_bearing) * grid_range / RANGE_BIN_M), MIN_POLAR_GRID_COLUMNS)
    step = (max_bearing - min_bearing) / columns
    return Frustum(
        "fan",
        POLAR_GRID_ROWS,
        columns,
        math.ceil(grid_range / RANGE_BIN_M),
        0,
        1,
        min_bearing + step / 2,
        step,
        RANGE_BIN_M / 2,
        RANGE_BIN_M,
    )


def build_object_layers(
    polar_grids: Sequence[Frustum], cameras: np.ndarray, context: np.ndarray
) -> list[SparseLayer]:
    """Return one layer for each polar grid.

    `context` is float32 `[object, channel]`, and `cameras` holds each object's index into `polar_grids`.
    """
    order = np.lexsort((context[:, -len(OBJECT_CHANNELS)], cameras))
    cameras, context = cameras[order], context[order]
    bearing, distance, sigma = context[:, -len(OBJECT_CHANNELS) :].T[:3]
    depth = _compute_bin_centres(max(polar_grid.bins for polar_grid in polar_grids)) - distance[:, None]
    depth *= depth
    depth /= -2 * np.maximum(sigma, RANGE_BIN_M / 2)[:, None] ** 2
    is_inside = depth > -(TRUNCATION_SIGMAS**2) / 2
    np.exp(np.maximum(depth, -(TRUNCATION_SIGMAS**2), out=depth), out=depth)  # a denormal result is slow
    depth *= is_inside
    depth /= depth.sum(1, keepdims=True) + 1e-9

    layers, bearings = [], bearing.tolist()
    starts = cameras.searchsorted(np.arange(len(polar_grids) + 1)).tolist()
    for polar_grid, start, end in zip(polar_grids, starts, starts[1:], strict=False):
        objects = slice(start, min(end, start + polar_grid.rows * polar_grid.columns))
        arrays = (
            _assign_pixels(polar_grid, bearings[objects]),
            depth[objects, : polar_grid.bins],
            context[objects],
        )
        layers.append(SparseLayer(OBJECT_LAYER_NAME, polar_grid, *map(torch.from_numpy, arrays)))
    return layers


@lru_cache(maxsize=MAX_CAMERAS)
def _compute_bin_centres(bins: int) -> np.ndarray:
    return (np.arange(bins, dtype=np.float32) + 0.5) * RANGE_BIN_M


def _assign_pixels(polar_grid: Frustum, bearings: list[float]) -> np.ndarray:
    """Return a distinct pixel index of `polar_grid` for each of the sorted `bearings`.

    Each bearing takes the first unused pixel from its nearest column on, in column-major order.
    """
    rows, columns, start, step = (
        polar_grid.rows,
        polar_grid.columns,
        polar_grid.column_start,
        polar_grid.column_step,
    )
    pixels, slot = [], -1
    for max_slot, bearing in enumerate(bearings, rows * columns - len(bearings)):
        slot = min(max(round((bearing - start) / step) * rows, slot + 1), max_slot)
        pixels.append(slot % rows * columns + slot // rows)
    return np.array(pixels, np.int32)
