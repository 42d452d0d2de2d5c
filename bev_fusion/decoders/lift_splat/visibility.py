"""Finds the cells whose floor is not occluded from a camera by the obstacles on the grid."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from bev_fusion.decoders.lift_splat.views import GridVisibility

STEPS_PER_CELL = 2


class FloorRayCaster:
    """Finds the floor that each camera observes. Rays are 2D, so an obstacle of any height blocks them."""

    def __init__(self, visibility: GridVisibility, pixels_per_layer: int) -> None:
        step_m = visibility.grid.cell_size / STEPS_PER_CELL
        camera_index, cell_index = np.nonzero(
            visibility.floor_pixels >= 0
        )  # one entry per camera and visible cell
        positions = np.array([camera.position[:2] for camera in visibility.cameras])
        offsets = visibility.cell_centres[cell_index] - positions[camera_index]
        steps = np.hypot(*offsets.T) / step_m
        max_steps = math.ceil(steps.max(initial=1))
        ray_count = math.ceil(2 * math.pi * max_steps)  # over 360°, one step apart at the maximum range
        bearing = (
            np.round(np.arctan2(offsets[:, 1], offsets[:, 0]) / (2 * np.pi) * ray_count).astype(int)
            % ray_count
        )
        rays, ray_index = np.unique(camera_index * ray_count + bearing, return_inverse=True)
        angles = (rays % ray_count * (2 * np.pi / ray_count))[:, None]
        sample_offsets = np.stack([np.cos(angles), np.sin(angles)], -1) * (
            np.arange(max_steps + 1)[:, None] * step_m
        )

        def to_device(values: np.ndarray) -> Tensor:
            return torch.tensor(values, dtype=torch.int64, device=visibility.device)

        self._cells_on_ray = to_device(
            visibility.grid.compute_cell_indices(positions[rays // ray_count, None] + sample_offsets) + 1
        )
        self._sample_index = to_device(ray_index * (max_steps + 1) + steps.astype(int))
        self._pixel_index = to_device(
            camera_index * pixels_per_layer + visibility.floor_pixels[camera_index, cell_index]
        )
        self._cell_index = to_device(cell_index)

    def find_visible_floor(self, occupied: Tensor, valid_mask: Tensor) -> Tensor:
        """Return bool `[cell]`, from bool `occupied[cell]` and bool `valid_mask[camera, pixel]`."""
        hits = F.pad(occupied, (1, 0))[self._cells_on_ray].cumsum(1, dtype=torch.int32)
        is_clear = (hits.flatten()[self._sample_index] == 0) & valid_mask.flatten()[self._pixel_index]
        return (
            torch.zeros_like(occupied, dtype=torch.int32).index_add_(0, self._cell_index, is_clear.int()) > 0
        )
