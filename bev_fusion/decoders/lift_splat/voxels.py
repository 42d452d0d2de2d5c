"""FlashOcc's head: a label for each voxel above each cell, and the 2D occupancy grid derived from them."""

import math

import numpy as np
import torch
from torch import Tensor, nn

from bev_fusion.decoders.interface import HeadOutput
from bev_fusion.decoders.lift_splat.views import GridVisibility
from bev_fusion.decoders.lift_splat.visibility import FloorRayCaster
from bev_fusion.result import FREE, OCCUPIED, UNKNOWN, Voxels
from bev_fusion.settings import FusionSettings
from delta_perception.cuda.graphs import GraphedFunction
from delta_perception.models.lift_splat.config import ModelConfig

EMPTY_LABEL = "free"  # the label after the model's classes
MAX_FLOOR_HEIGHT_M = 1.0  # ground above this height is an obstacle, such as an embankment
CLEARANCE_M = 2.0  # above the floor; higher voxels, such as branches and bridges, are not obstacles


def build_voxel_head(config: ModelConfig) -> nn.Module:
    """Build the head, whose output channels are `[level, label]`, flattened."""
    width, levels = config.bev_output_channels, config.head_settings["levels"]
    return nn.Sequential(
        nn.Conv2d(width, width, 3, padding=1),
        nn.ReLU(),
        nn.Conv2d(width, 2 * width, 1),
        nn.Softplus(),
        nn.Conv2d(2 * width, levels * (len(config.classes) + 1), 1),
    )


def decode_voxel_labels(output: Tensor, config: ModelConfig) -> Tensor:
    """Return the top-scoring label of each voxel, `[row, column, level]`."""
    return output[0].permute(1, 2, 0).unflatten(2, (-1, len(config.classes) + 1)).argmax(3)


class VoxelPostprocessor:
    """Decodes voxel labels, and reduces them to an occupancy grid and a detection grid."""

    def __init__(self, config: ModelConfig, visibility: GridVisibility, settings: FusionSettings) -> None:
        self._config, self._visibility = config, visibility
        device, frustum, head_settings = visibility.device, config.build_frustum(), config.head_settings
        z_min, z_max = config.heights_m
        self._level_m = (z_max - z_min) / head_settings["levels"]
        self._names = (*config.classes, EMPTY_LABEL)
        self._levels = torch.arange(head_settings["levels"], device=device)
        self._ground_level = math.floor(-z_min / self._level_m)
        self._is_floor_level = z_min + (self._levels + 0.5) * self._level_m <= MAX_FLOOR_HEIGHT_M
        self._is_floor = torch.tensor(
            [name in head_settings["floor_classes"] for name in self._names], device=device
        )
        self._ray_caster = FloorRayCaster(visibility, frustum.rows * frustum.columns)
        self._visible_mask = torch.tensor(visibility.visible_mask, device=device)
        self._labels = torch.zeros(
            *visibility.grid.shape, head_settings["levels"], dtype=torch.int64, device=device
        )
        self._valid_mask = torch.zeros(
            len(visibility.cameras), frustum.rows, frustum.columns, dtype=torch.bool, device=device
        )
        self._compute_grids_graph = GraphedFunction(self._compute_grids, device)

    def __call__(self, output: Tensor, depth: Tensor, cameras: tuple[int, ...]) -> HeadOutput:
        self._labels.copy_(decode_voxel_labels(output, self._config))
        torch.any(depth, 1, out=self._valid_mask)
        labels, occupancy, scores = (tensor.cpu().numpy() for tensor in self._compute_grids_graph())
        grid = self._visibility.grid
        voxels = Voxels(self._names, labels, grid.z + self._config.heights_m[0], self._level_m)
        return HeadOutput(
            grid, [], scores.view(np.uint8), self._visibility.get_coverage(cameras), occupancy, voxels
        )

    def _compute_grids(self) -> tuple[Tensor, ...]:
        labels, valid_mask, empty_label = (
            self._labels.flatten(0, 1),
            self._valid_mask.flatten(1),
            len(self._names) - 1,
        )
        is_visible = (self._visible_mask & valid_mask.any(1, keepdim=True)).any(0)
        floor = self._is_floor[labels] & self._is_floor_level
        has_floor = floor.any(1)
        floor_level = torch.where(has_floor, (floor * self._levels).amax(1), self._ground_level)
        is_below_clearance = self._levels <= floor_level[:, None] + round(CLEARANCE_M / self._level_m)
        occupied = ((labels != empty_label) & ~floor & is_below_clearance).any(1) & is_visible
        # The network also predicts occluded floor, which is no evidence of free space.
        free = has_floor & self._ray_caster.find_visible_floor(occupied, valid_mask)
        occupancy = torch.where(occupied, OCCUPIED, torch.where(free, FREE, UNKNOWN))
        scores = (
            labels.new_zeros(empty_label + 1, len(labels), dtype=torch.int8).scatter_(0, labels.T, 100)[:-1]
            * is_visible
        )
        grids = torch.where(is_visible, labels.T, UNKNOWN), occupancy, scores
        return tuple(
            tensor.to(torch.int8).contiguous().unflatten(-1, self._visibility.grid.shape) for tensor in grids
        )
