"""Projects a distilled model's pixels onto its grid, and computes each cell's normalization gain."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from bev_fusion.decoders.lift_splat.views import GridVisibility
from bev_fusion.pooling import VoxelGrid, map_from_points
from delta_perception.cameras import RectifiedCamera
from delta_perception.models.distilled.contact import compute_contact_points
from delta_perception.models.lift_splat.config import ModelConfig

MIN_VIEW_SPAN_M = 2.0  # a nearer object fills the image, so its pixel count saturates


class ContactProjection:
    """The scatter map from the pixels' ground-contact points to cells, for `batch` frame sets."""

    def __init__(
        self, config: ModelConfig, cameras: Sequence[RectifiedCamera], device: torch.device, batch: int = 1
    ) -> None:
        self.visibility = visibility = GridVisibility(config, cameras, device)
        (rows, columns), cell_size = config.grid_size, config.cell_size_m
        points = F.pad(compute_contact_points(config, cameras, device), (0, 1))
        voxel_grid = VoxelGrid((0, 0, -1), (cell_size, cell_size, 2), (columns, rows, 1))
        self.scatter_map = map_from_points(points.expand(batch, *points.shape), voxel_grid)
        pixels_per_m = (
            np.array([_compute_pixels_per_m(camera, visibility.cell_centres) for camera in cameras])
            / config.stride
        )
        self._weights = torch.tensor(
            pixels_per_m * visibility.visible_mask, dtype=torch.float32, device=device
        )

    def compute_gain(self, active_mask: Tensor) -> Tensor:
        """Return the `[..., row, column, 1]` gain for `active_mask`, bool `[..., camera]`.

        It makes an object's pooled weight independent of range and camera count, and is 0 out of view.
        """
        total = (active_mask[..., None] * self._weights).sum(-2)
        return torch.where(total > 0, 1 / total, 0).unflatten(-1, (*self.visibility.grid.shape, 1))


def _compute_pixels_per_m(camera: RectifiedCamera, centres: np.ndarray) -> np.ndarray:
    distance = np.hypot(np.hypot(*(centres - camera.position[:2]).T), camera.mount_height_m)
    return np.minimum(camera.fy / distance, camera.height / MIN_VIEW_SPAN_M)
