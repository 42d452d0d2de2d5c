"""Rotated and mirrored windows of the pooled grid, and the BEV network's loss on them."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from bev_fusion.decoders.distilled.network import BOX_CHANNELS
from bev_fusion.grid import OCCUPIED, UNKNOWN
from delta_perception.models.lift_splat.config import ModelConfig
from delta_tools.fitting.crops import compute_gaussian
from delta_tools.fitting.samples import TrainingSamples, filter_detections_to_grid

WINDOW_SIZE = 48
OBJECT_WINDOW_FRACTION = 0.7
MIN_SIGMA_M, SIGMA_WIDTH_RATIO = 0.2, 0.25  # of the peak at an object's centre
UNKNOWN_WEIGHT = 0.2  # an unmeasured cell is a negative example with this reduced loss weight


class BevWindowSampler:
    """Samples training windows. The network gets no window position, so it cannot memorise locations."""

    def __init__(self, samples: TrainingSamples, config: ModelConfig) -> None:
        self._samples, self._config, self._device = samples, config, samples.device
        (x, y), cell_size = config.corner_m, config.cell_size_m
        objects = [
            [
                detection
                for detection in filter_detections_to_grid(detections, config)
                if detection.label in config.classes
            ]
            for detections in samples.objects
        ]
        table = np.zeros((len(samples), max(1, *map(len, objects)), 9), np.float32)
        for sample_rows, detections in zip(table, objects, strict=True):
            for row, detection in zip(sample_rows, detections, strict=False):
                sigma = (
                    max(
                        MIN_SIGMA_M,
                        SIGMA_WIDTH_RATIO * min(detection.length, detection.width),
                        0.8 * cell_size,
                    )
                    / cell_size
                )
                row[:4] = (
                    (detection.x - x) / cell_size - 0.5,
                    (detection.y - y) / cell_size - 0.5,
                    sigma,
                    config.classes.index(detection.label),
                )
                row[4:] = (
                    *np.log([detection.length, detection.width, detection.height]),
                    np.cos(detection.yaw),
                    np.sin(detection.yaw),
                )
        self._objects = torch.from_numpy(table).to(self._device)

    def compute_loss(
        self,
        network: Callable[[Tensor], Tensor],
        frame_set_indices: Tensor,
        pooled: Tensor,
        visible: Tensor,
        count: int,
    ) -> Tensor:
        """Return the loss of `network` on `count` windows per frame set.

        `pooled` is `[frame set, row, column, channel]`, and `visible` is bool `[frame set, row, column]`.
        """
        batch_indices = (
            torch.arange(len(frame_set_indices), device=self._device)[:, None].expand(-1, count).flatten()
        )
        grid_from_window, cell_coordinates = self._sample_windows(frame_set_indices, visible, count)
        cell_index = batch_indices[:, None, None], cell_coordinates[..., 1], cell_coordinates[..., 0]
        output = network(pooled[cell_index].permute(0, 3, 1, 2)).float().permute(0, 2, 3, 1)
        class_count, weights = len(self._config.classes), visible[cell_index]
        loss = output.new_zeros(())
        if class_count:
            loss = loss + self._compute_object_loss(
                output,
                self._objects[frame_set_indices[batch_indices]],
                grid_from_window,
                cell_coordinates,
                weights,
            )
        if self._config.head_settings["obstacles"]:
            cells = self._samples.cell_states[frame_set_indices]
            was_measured = (cells != UNKNOWN).flatten(1).any(1)[batch_indices, None, None]
            states = cells[cell_index]
            weights = weights * torch.where(states == UNKNOWN, UNKNOWN_WEIGHT, 1) * was_measured
            occupied_target = (states == OCCUPIED).float()
            occupancy_loss = F.binary_cross_entropy_with_logits(
                output[..., class_count], occupied_target, weights, reduction="sum"
            )
            loss = loss + 4 * occupancy_loss / (
                (occupied_target * weights).sum() + 0.01 * occupied_target.numel()
            )
        return loss

    def _sample_windows(
        self, frame_set_indices: Tensor, visible: Tensor, count: int
    ) -> tuple[Tensor, Tensor]:
        """Return `grid_from_window` `[window, 2, 2]`, and each cell's grid column and row.

        The cell coordinates are `[window, row, column, 2]`.
        """
        device, (rows, columns) = self._device, self._config.grid_size
        side, window_count = min(WINDOW_SIZE, rows, columns), len(frame_set_indices) * count
        objects = self._objects[frame_set_indices]
        object_cells = (
            objects[..., 1].round().clamp(0, rows - 1) * columns
            + objects[..., 0].round().clamp(0, columns - 1)
        ).long()
        sampling_weights = torch.zeros(len(frame_set_indices), rows * columns, device=device)
        sampling_weights.scatter_add_(1, object_cells, (objects[..., 2] > 0).float())
        if self._config.head_settings["obstacles"]:
            sampling_weights += F.normalize(
                (self._samples.cell_states[frame_set_indices] == OCCUPIED).flatten(1).float(), 1
            )
        uniform_weights = F.normalize(visible.flatten(1) + 1e-6, 1)
        anchor_cells = torch.multinomial(
            uniform_weights.lerp(F.normalize(sampling_weights, 1), OBJECT_WINDOW_FRACTION), count, True
        ).flatten()
        corners = torch.stack([anchor_cells % columns, anchor_cells // columns], 1)
        corners -= torch.randint(side // 6, side - side // 6, (window_count, 2), device=device)
        corners[:, 0].clamp_(0, columns - side)
        corners[:, 1].clamp_(0, rows - side)

        identity = torch.eye(2, device=device)
        signs = 2 * torch.randint(2, (window_count, 1, 2), device=device) - 1
        grid_from_window = (
            torch.where(torch.rand(window_count, 1, 1, device=device) < 0.5, identity, 1 - identity) * signs
        )
        offsets = torch.arange(side, device=device) - (side - 1) / 2
        rotated_offsets = (
            grid_from_window[:, None, None, :, 0] * offsets[:, None]
            + grid_from_window[:, None, None, :, 1] * offsets[:, None, None]
        )
        return grid_from_window, (rotated_offsets + (side - 1) / 2).round().long() + corners[:, None, None]

    def _compute_object_loss(
        self,
        output: Tensor,
        objects: Tensor,
        grid_from_window: Tensor,
        cell_coordinates: Tensor,
        visible: Tensor,
    ) -> Tensor:
        class_count = len(self._config.classes)
        sigma = objects[:, None, None, :, 2]
        squared_distances = (objects[:, None, None, :, :2] - cell_coordinates[..., None, :]).square().sum(-1)
        heatmap, nearest = (
            compute_gaussian(squared_distances / sigma.square().clamp(min=1e-3)) * (sigma > 0)
        ).max(-1)
        assigned = objects[torch.arange(len(objects), device=self._device)[:, None, None], nearest]
        target = heatmap[..., None] * (assigned[..., 3:4] == torch.arange(class_count, device=self._device))
        class_loss = F.binary_cross_entropy_with_logits(
            output[..., :class_count], target, visible[..., None].float(), reduction="sum"
        )

        def rotate_vectors_to_window(vectors: Tensor) -> Tensor:
            return (vectors[..., None] * grid_from_window[:, None, None]).sum(-2)

        cosine, sine = rotate_vectors_to_window(assigned[..., 7:]).unbind(-1)
        double_yaw = torch.stack([cosine.square() - sine.square(), 2 * cosine * sine], -1)
        offset, log_size, yaw = output[..., class_count + 1 :].split(list(BOX_CHANNELS.values()), -1)
        box_errors = (
            0.5 * (offset - rotate_vectors_to_window(assigned[..., :2] - cell_coordinates)).abs().sum(-1)
            + 0.5 * (log_size - assigned[..., 4:7]).abs().sum(-1)
            + 0.1 * (yaw - double_yaw).abs().sum(-1)
        )
        weights = heatmap * visible
        return (2 * class_loss + (box_errors * weights).sum()) / (weights.sum() + 0.001 * weights.numel())
