"""The benchmark's maps: a nuScenes rig with BEVDet's frustum at three sizes, and the default model's."""

import json
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from bev_fusion.grid import Grid
from bev_fusion.layout import CameraLayout, compute_default_area
from bev_fusion.pooling import Rounding, ScatterMap, VoxelGrid, map_from_rays
from delta_perception.cameras import load_rig
from delta_perception.cameras.rectification import get_upright_size, rectify_camera
from delta_perception.models.detection2d.lifting import build_polar_grid
from delta_perception.settings import BackboneSettings

NETWORK_ROWS, NETWORK_COLUMNS = 256, 704
IMAGE_SCALE, CROPPED_ROWS = 0.44, 140


@dataclass(frozen=True)
class MapSpecification:
    rows: int
    columns: int
    depth_range_m: tuple[float, float, float]
    grid: VoxelGrid
    rounding: Rounding

    def load_geometry(self, data_directory: Path, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
        """Return the `rays`, `ground_from_camera` and `depths` arguments of `map_from_rays`."""
        cameras = json.loads((data_directory / "nuscenes/calibration.json").read_text(encoding="utf-8"))[
            "cameras"
        ]
        v, u = torch.meshgrid(
            torch.linspace(0, NETWORK_ROWS - 1, self.rows) + CROPPED_ROWS,
            torch.linspace(0, NETWORK_COLUMNS - 1, self.columns),
            indexing="ij",
        )
        pixels = torch.stack([u / IMAGE_SCALE, v / IMAGE_SCALE, torch.ones_like(u)], -1)
        rays = torch.stack([pixels @ torch.tensor(camera["K"]).inverse().T for camera in cameras])
        poses = torch.tensor([camera["T_world_camera"] for camera in cameras])
        return rays[None].to(device), poses[None].to(device), torch.arange(*self.depth_range_m).to(device)

    def build_map(self, data_directory: Path, device: torch.device) -> ScatterMap:
        return map_from_rays(*self.load_geometry(data_directory, device), self.grid, self.rounding)


def make_square_grid(cells_per_side: int, cell_size_m: float, bottom_m: float, top_m: float) -> VoxelGrid:
    corner = -cells_per_side * cell_size_m / 2
    return VoxelGrid(
        (corner, corner, bottom_m),
        (cell_size_m, cell_size_m, top_m - bottom_m),
        (cells_per_side, cells_per_side, 1),
    )


FRUSTUMS = {
    "small": MapSpecification(16, 44, (1, 60, 1.0), make_square_grid(200, 0.512, -5, 3), "truncate"),
    "medium": MapSpecification(16, 44, (1, 45, 0.5), make_square_grid(200, 0.4, -1, 5.4), "truncate"),
    "large": MapSpecification(32, 88, (1, 60, 0.5), make_square_grid(360, 0.3, -10, 10), "floor"),
}


def build_default_model_map(data_directory: Path, scene: str, device: torch.device) -> ScatterMap:
    """Return the map that the fusion stage builds for `scene` with default settings."""
    geometries = {}
    for camera in load_rig(data_directory / scene / "calibration.json").calibrated():
        rectified = rectify_camera(camera, *get_upright_size(camera))
        geometries[camera.name] = rectified, build_polar_grid(rectified, BackboneSettings().max_range_m)
    grid = Grid.from_area(compute_default_area(list(geometries.values())))
    return CameraLayout(geometries, grid, device).polar_map.scatter_map


def make_random_layer(scatter_map: ScatterMap, channels: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    depth = torch.randn(scatter_map.depth_shape, device=scatter_map.device).softmax(2)
    feat = torch.randn(*scatter_map.pixel_shape, channels, device=scatter_map.device)
    return depth.to(dtype), feat.to(dtype)


def make_blob_mask(
    scatter_map: ScatterMap, blobs_per_camera: int, seed: int, changed_fraction: float = 0.1
) -> Tensor:
    """Return a change mask of the `changed_fraction` of each camera's pixels nearest to random centres."""
    batch, cameras, rows, columns = scatter_map.pixel_shape
    generator = torch.Generator().manual_seed(seed)
    centres = torch.rand(batch * cameras, blobs_per_camera, 2, generator=generator) * torch.tensor(
        [rows, columns]
    )
    pixels = torch.cartesian_prod(torch.arange(rows), torch.arange(columns)).float()
    distances = torch.cdist(pixels[None], centres).amin(-1)
    nearest = distances.topk(round(changed_fraction * rows * columns), largest=False).indices
    mask = torch.zeros_like(distances, dtype=torch.bool).scatter_(1, nearest, True)
    return mask.view(scatter_map.pixel_shape).to(scatter_map.device)
