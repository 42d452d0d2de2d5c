"""Data derived from a lift-splat model's grid and its cameras: the scatter map and each cell's visibility."""

from collections.abc import Sequence

import numpy as np
import torch

from bev_fusion.grid import Grid
from bev_fusion.pooling import ScatterMap, VoxelGrid, map_from_rays
from bev_fusion.pooling.builder import build_points_from_rays
from bev_fusion.pooling.points import ScatterPoints
from delta_perception.cameras import RectifiedCamera
from delta_perception.models.lift_splat.config import ModelConfig

VISIBILITY_HEIGHTS_M = (0.0, 1.0, 2.0)


def build_model_grid(config: ModelConfig, ground_z: float = 0.0) -> Grid:
    rows, columns = config.grid_size
    return Grid(*config.corner_m, config.cell_size_m, columns, rows, ground_z)


class FrustumRays:
    """The ray of each pixel of each camera's layer. Its scatter maps are for a batch size of 1."""

    def __init__(self, config: ModelConfig, cameras: Sequence[RectifiedCamera], device: torch.device) -> None:
        frustum, (z_min, z_max), (rows, columns) = config.build_frustum(), config.heights_m, config.grid_size
        pixel_x, pixel_y = np.meshgrid(
            frustum.column_start + frustum.column_step * np.arange(frustum.columns),
            frustum.row_start + frustum.row_step * np.arange(frustum.rows),
        )
        rays = [
            ((pixel_x - camera.cx) / camera.fx, (pixel_y - camera.cy) / camera.fy, np.ones_like(pixel_y))
            for camera in cameras
        ]
        # In float64, which a map frame's large coordinates need.
        self._rays = torch.tensor(np.moveaxis(np.array(rays), 1, -1), device=device)[None]
        self._poses = np.array([camera.ground_from_camera for camera in cameras])
        self._poses[:, 2, 3] -= [camera.ground_z for camera in cameras]
        cell_size = config.cell_size_m
        voxel_grid = VoxelGrid(
            (*config.corner_m, z_min), (cell_size, cell_size, z_max - z_min), (columns, rows, 1)
        )
        self._bins = torch.tensor(frustum.compute_depths(), device=device), voxel_grid, config.rounding

    def build_scatter_map(self) -> ScatterMap:
        return map_from_rays(self._rays, torch.tensor(self._poses)[None], *self._bins)

    def compute_compensated_points(self, current_from_previous: Sequence[np.ndarray]) -> ScatterPoints:
        """Return one frame set's scatter points, after each camera's 3 x 3 planar motion."""
        poses = self._poses.copy()
        poses[:, [0, 1, 3]] = np.array(current_from_previous) @ poses[:, [0, 1, 3]]
        return build_points_from_rays(self._rays, torch.tensor(poses)[None], *self._bins)


class GridVisibility:
    """The cells of a model's grid that are in each camera's view and depth range."""

    def __init__(self, config: ModelConfig, cameras: Sequence[RectifiedCamera], device: torch.device) -> None:
        self.cameras, self.device = cameras, device
        self.grid = build_model_grid(config, cameras[0].ground_z)
        self.cell_centres = self.grid.compute_cell_centres(np.arange(self.grid.rows * self.grid.columns))
        self._frustum = config.build_frustum()
        pixels = np.array(
            [[self._project_cells(camera, height) for camera in cameras] for height in VISIBILITY_HEIGHTS_M]
        )
        self.floor_pixels = pixels[0]  # [camera, cell]: the layer pixel that its floor projects to, or -1
        self.visible_mask = pixels.max(0) >= 0  # [camera, cell]
        self._coverage_cameras: tuple[int, ...] | None = None

    def get_coverage(self, cameras: tuple[int, ...]) -> np.ndarray:
        """Return read-only `[row, column]`: how many of `cameras` have each cell in view and in range."""
        if cameras != self._coverage_cameras:
            self._coverage = self.visible_mask[list(cameras)].sum(0, dtype=np.uint8).reshape(self.grid.shape)
            self._coverage.flags.writeable = False
            self._coverage_cameras = cameras
        return self._coverage

    def _project_cells(self, camera: RectifiedCamera, height: float) -> np.ndarray:
        """Return the layer pixel of each cell's centre at `height` above the ground; -1 if out of view."""
        frustum, depths = self._frustum, self._frustum.compute_depths()
        points = np.column_stack(
            [self.cell_centres, np.full(len(self.cell_centres), camera.ground_z + height)]
        )
        axial_depth = (points - camera.position) @ camera.rotation[:, 2]
        normalized = np.nan_to_num(
            (camera.project_points(points) + 0.5) / (camera.width, camera.height), nan=-1
        )
        is_visible = (
            ((normalized >= 0) & (normalized < 1)).all(-1)
            & (depths[0] <= axial_depth)
            & (axial_depth <= depths[-1])
        )
        column, row = (normalized.clip(0, 1) * (frustum.columns, frustum.rows)).astype(np.int64).T
        return np.where(is_visible, row * frustum.columns + column, -1)
