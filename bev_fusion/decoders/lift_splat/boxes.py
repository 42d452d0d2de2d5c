"""CenterPoint's head: a heat map for each class, and a box regression for each cell."""

import numpy as np
import torch
from torch import Tensor, nn

from bev_fusion.decoders.interface import HeadOutput
from bev_fusion.decoders.lift_splat.suppression import MAX_BOXES, NonMaxSuppressor
from bev_fusion.decoders.lift_splat.views import GridVisibility
from bev_fusion.result import Detection
from bev_fusion.settings import FusionSettings
from delta_perception.cuda.graphs import GraphedFunction
from delta_perception.models.lift_splat.config import ModelConfig
from delta_perception.models.resnet import build_conv_block

# The channels after the heat maps. Each entry has its own branch in the head, and the heat maps share one.
BOX_CHANNELS = {"offset": 2, "z": 1, "log_size": 3, "sine_cosine": 2, "velocity": 2}
MAX_OUTSIDE_DISTANCE_M = 10.0  # of a box's centre from the grid, or from the ground


def build_box_head(config: ModelConfig) -> nn.Module:
    """Build the head with its branches merged into one convolution, which is much faster than one each."""
    width = config.head_settings["channels"]
    branch_channels = width * (1 + len(BOX_CHANNELS))
    return nn.Sequential(
        build_conv_block(config.bev_output_channels, width),
        build_conv_block(width, branch_channels),
        nn.Conv2d(branch_channels, len(config.classes) + sum(BOX_CHANNELS.values()), 3, padding=1),
    )


class BoxPostprocessor:
    """Decodes the top-scoring boxes, and applies non-maximum suppression."""

    def __init__(self, config: ModelConfig, visibility: GridVisibility, settings: FusionSettings) -> None:
        self._classes, self._visibility, self._min_score = config.classes, visibility, settings.min_score
        grid, device = visibility.grid, visibility.device
        channels = len(config.classes) + sum(BOX_CHANNELS.values())
        self._cells = torch.zeros(1, *grid.shape, channels, device=device)
        self._output = self._cells.permute(0, 3, 1, 2)
        self._corners = torch.tensor(
            visibility.cell_centres - grid.cell_size / 2 - (grid.x_min, grid.y_min),
            dtype=torch.float32,
            device=device,
        )
        half_extent = np.array([grid.columns, grid.rows, 0]) * grid.cell_size / 2
        self._grid_centre = torch.tensor(half_extent, dtype=torch.float32, device=device)
        self._max_offset = self._grid_centre + MAX_OUTSIDE_DISTANCE_M
        head_settings = config.head_settings
        self._box_count = min(
            head_settings["max_boxes"], MAX_BOXES, len(visibility.cell_centres) * len(config.classes)
        )
        self._suppressor = NonMaxSuppressor(
            head_settings["overlap_factors"], head_settings["max_overlap"], device
        )
        self._decode_graph = GraphedFunction(self._decode_boxes_on_device, device)

    def decode_boxes(self, output: Tensor) -> tuple[np.ndarray, np.ndarray]:
        """Return the boxes, with the columns that NonMaxSuppressor takes, and the detection grid."""
        self._output.copy_(output)
        table, scores = (tensor.cpu().numpy() for tensor in self._decode_graph())
        grid, table = self._visibility.grid, table[table[:, 7] > 0].astype(np.float64)
        table[:, :3] += grid.x_min, grid.y_min, grid.z
        return table, scores

    def __call__(self, output: Tensor, depth: Tensor, cameras: tuple[int, ...]) -> HeadOutput:
        visibility, (table, scores) = self._visibility, self.decode_boxes(output)
        coverage = visibility.get_coverage(cameras)
        if len(cameras) < len(visibility.cameras):  # drop boxes that only an inactive camera covers
            cells = visibility.grid.compute_cell_indices(table[:, :2])
            table = table[
                (cells < 0) | (coverage.ravel()[cells] > 0) | ~visibility.visible_mask[:, cells].any(0)
            ]
        objects = [Detection(self._classes[int(row[8])], *row[:8]) for row in table.tolist()]
        return HeadOutput(visibility.grid, objects, scores, coverage)

    def _decode_boxes_on_device(self) -> tuple[Tensor, Tensor]:
        class_count, cells, grid = len(self._classes), self._cells.flatten(0, 2), self._visibility.grid
        scores = cells[:, :class_count].sigmoid().nan_to_num_()
        top_scores, index = scores.flatten().topk(self._box_count)
        cell, label = index // class_count, index % class_count
        offset, z, log_size, sine_cosine, _ = cells[cell, class_count:].split(list(BOX_CHANNELS.values()), 1)
        centre = torch.cat([torch.add(self._corners[cell], offset, alpha=grid.cell_size), z], 1)
        yaw = torch.atan2(sine_cosine[:, :1], sine_cosine[:, 1:])
        table = torch.cat([centre, log_size.exp(), yaw, top_scores[:, None], label[:, None].float()], 1)
        is_in_range = ((centre - self._grid_centre).abs() <= self._max_offset).all(1)
        table[:, 7] *= (top_scores >= self._min_score) & is_in_range & table.sum(1).isfinite()
        self._suppressor(table)
        return table, (scores * 100).round_().byte().T.contiguous().view(class_count, *grid.shape)
