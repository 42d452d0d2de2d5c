"""Data derived from the cameras' geometry: the default area, the scatter map and each cell's visibility."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from bev_fusion.grid import Grid
from bev_fusion.pooling import VoxelGrid, map_from_points, pool_pixels
from delta_perception.cameras import RectifiedCamera
from delta_perception.features import Frustum, SparseLayer

LayerGeometry = tuple[RectifiedCamera, Frustum]

# A ground point's range error is range^2 / height times the angular error. This limits it to 1 m.
MAX_RANGE_SQUARED_PER_HEIGHT_M = 330
BODY_HEIGHT_M = 0.9


def compute_default_area(geometries: Sequence[LayerGeometry]) -> tuple[float, ...]:
    """Return x_min, x_max, y_min, y_max in integer metres, around the cameras and their usable ground."""
    points = []
    for camera, frustum in geometries:
        max_range_m = min(
            math.sqrt(MAX_RANGE_SQUARED_PER_HEIGHT_M * camera.mount_height_m),
            float(frustum.compute_depths()[-1]),
        )
        points += [camera.compute_ground_outline(max_range_m), camera.position[None, :2]]
    minimum, maximum = np.floor(np.concatenate(points).min(0)), np.floor(np.concatenate(points).max(0)) + 1
    return float(minimum[0]), float(maximum[0]), float(minimum[1]), float(maximum[1])


class PolarGridMap:
    """Pools sparse layers from the polar grids of `geometries` into `grid`."""

    def __init__(self, geometries: Sequence[LayerGeometry], grid: Grid, device: torch.device) -> None:
        self._device = device
        shapes = [(frustum.bins, frustum.rows, frustum.columns) for _, frustum in geometries]
        self._bins, self._rows, self._columns = np.max(shapes, 0).tolist()

        # Relative to the grid's corner, so that float32 suffices for a map frame's large coordinates.
        points = torch.full(
            (1, len(shapes), self._bins, self._rows, self._columns, 3), math.nan, device=device
        )
        for camera_points, (camera, frustum) in zip(points[0], geometries, strict=True):
            bearings = (
                camera.heading_rad + frustum.column_start + frustum.column_step * np.arange(frustum.columns)
            )
            directions = np.stack([np.cos(bearings), np.sin(bearings), np.zeros_like(bearings)], -1)
            origin = (*(camera.position[:2] - (grid.x_min, grid.y_min)), 0)
            camera_points[: frustum.bins, :, : frustum.columns] = torch.tensor(
                origin + frustum.compute_depths()[:, None, None, None] * directions,
                dtype=torch.float32,
                device=device,
            )
        voxel_grid = VoxelGrid((0, 0, -1), (grid.cell_size, grid.cell_size, 2), (grid.columns, grid.rows, 1))
        self.scatter_map = map_from_points(points, voxel_grid)

    def pool_layers(self, layers: Mapping[int, SparseLayer], context: np.ndarray) -> Tensor:
        """Return `[channel, row, column]`: the sum of depth times `context` in each cell.

        `layers` are on the host, keyed by geometry index. `context` is `[pixel, channel]`, for their pixels.
        """
        depths = [layer.depth.numpy() for layer in layers.values()]
        depth = np.zeros((len(context), self._bins), np.result_type(*{array.dtype for array in depths}))
        pixels, start = np.empty(len(context), np.int64), 0
        for (index, layer), layer_depth in zip(layers.items(), depths, strict=True):
            layer_slice, start = slice(start, start + len(layer_depth)), start + len(layer_depth)
            row, column = np.divmod(layer.pixels.numpy(), layer.frustum.columns)
            pixels[layer_slice] = (index * self._rows + row) * self._columns + column
            depth[layer_slice, : layer.frustum.bins] = layer_depth
        operands = (
            torch.from_numpy(array).to(self._device).float() for array in (depth, context.astype(np.float32))
        )
        return pool_pixels(self.scatter_map, torch.from_numpy(pixels), *operands)[0, 0].permute(2, 0, 1)


class CameraLayout:
    """The cameras of one grid, with their scatter map and their `[camera, cell]` visibility."""

    def __init__(self, geometries: Mapping[str, LayerGeometry], grid: Grid, device: torch.device) -> None:
        self.grid = grid
        self.camera_names = list(geometries)
        self.cameras = [camera for camera, _ in geometries.values()]
        self.polar_map = PolarGridMap(list(geometries.values()), grid, device)
        self._device = device
        self.polar_grids = frustums = [frustum for _, frustum in geometries.values()]
        centres = grid.compute_cell_centres(np.arange(grid.rows * grid.columns))
        self._max_ranges_m = [float(frustum.compute_depths()[-1]) for frustum in frustums]
        self.visible_mask = np.stack(
            [self._compute_visible_mask(index, centres) for index in range(len(frustums))]
        )
        self._coverage_cameras: tuple[int, ...] | None = None

    def compute_visibility(self, points: np.ndarray) -> np.ndarray:
        """Return bool `[point, camera]`: whether an object at each x and y of `points` is in view."""
        cells = self.grid.compute_cell_indices(points)
        is_visible = self.visible_mask[:, cells].T
        is_visible[cells < 0] = False
        return is_visible

    def get_coverage(self, cameras: tuple[int, ...]) -> tuple[np.ndarray, Tensor]:
        """Return how many `cameras` cover each cell, `[row, column]`, and a device copy clamped to >= 1."""
        if cameras != self._coverage_cameras:
            counts = self.visible_mask[list(cameras)].sum(0, dtype=np.uint8).reshape(self.grid.shape)
            self._coverage = counts, torch.tensor(counts, device=self._device).clamp(min=1).float()
            counts.flags.writeable = False
            self._coverage_cameras = cameras
        return self._coverage

    def _compute_visible_mask(self, index: int, points: np.ndarray) -> np.ndarray:
        camera = self.cameras[index]
        height = camera.ground_z + min(BODY_HEIGHT_M, camera.mount_height_m * 0.75)
        pixels = camera.project_points(np.column_stack([points, np.full(len(points), height)]))
        in_image = ((pixels >= 0) & (pixels < (camera.width, camera.height))).all(-1)
        return in_image & (np.hypot(*(points - camera.position[:2]).T) <= self._max_ranges_m[index])
