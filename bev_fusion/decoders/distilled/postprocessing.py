"""Converts a distilled head's output to detections and grids."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from bev_fusion.decoders.distilled.network import BOX_CHANNELS
from bev_fusion.decoders.distilled.peaks import CudaPeakFinder, PeakFinder
from bev_fusion.decoders.interface import HeadOutput
from bev_fusion.decoders.lift_splat.views import GridVisibility
from bev_fusion.grid import FREE, OCCUPIED, UNKNOWN
from bev_fusion.result import Detection
from bev_fusion.settings import FusionSettings
from delta_perception.cuda import synchronize_stream
from delta_perception.models.distilled.contact import FLOOR_CHANNEL
from delta_perception.models.lift_splat.config import ModelConfig

DUPLICATE_DISTANCE_RATIO = 0.6  # centres closer than this times the shortest side are duplicates
MAX_LOG_SIZE = 4.0
# A free cell needs a pixel with this floor score, and obstacle scores below these in it and its neighbours.
MIN_FLOOR_SCORE, MAX_CELL_OBSTACLE_SCORE, MAX_NEIGHBOUR_OBSTACLE_SCORE = 0.92, 0.03, 0.15


class DistilledPostprocessor:
    """Decodes the head output. `submit_output` only enqueues fixed-shape work, for CUDA graph capture."""

    def __init__(self, config: ModelConfig, visibility: GridVisibility, settings: FusionSettings) -> None:
        self._classes, self._visibility, self._settings = config.classes, visibility, settings
        self._has_obstacles = config.head_settings["obstacles"]
        class_count, grid, device = len(config.classes), visibility.grid, visibility.device
        is_cuda, shape = device.type == "cuda", (class_count + 1 + sum(BOX_CHANNELS.values()), *grid.shape)
        self._peak_finder = (
            CudaPeakFinder(class_count, settings.min_score, shape, device)
            if is_cuda
            else PeakFinder(class_count, settings.min_score)
        )
        self._occupancy = torch.zeros(grid.shape, dtype=torch.int8, pin_memory=is_cuda)
        if settings.learned_free_space:
            self._floor_pixels = torch.tensor(
                _mask_border_pixels(visibility.floor_pixels, config) + 1, device=device
            )

    def submit_output(self, output: Tensor, visible_mask: Tensor, context: Tensor) -> None:
        """Enqueue the postprocessing of `output`, `[1, channel, row, column]`.

        `visible_mask` is bool `[row, column]`, and `context` is `[camera, row, column, channel]`.
        """
        self._peak_finder.submit_output(output[0], visible_mask)
        if self._has_obstacles:
            obstacle_scores = torch.where(visible_mask, output[0, len(self._classes)].sigmoid(), 0)
            self._occupancy.copy_(
                self._compute_occupancy(obstacle_scores, visible_mask, context), non_blocking=True
            )

    def _compute_occupancy(self, obstacle_scores: Tensor, visible_mask: Tensor, context: Tensor) -> Tensor:
        occupancy = torch.where(obstacle_scores > 0.5, OCCUPIED, UNKNOWN)
        if self._settings.learned_free_space:
            # The head could memorize where floor usually is, so require a floor pixel in this frame.
            is_floor_pixel = F.pad(context[..., FLOOR_CHANNEL].flatten(1) > MIN_FLOOR_SCORE, (1, 0))
            has_floor = is_floor_pixel.gather(1, self._floor_pixels).any(0).view_as(visible_mask)
            is_clear = (obstacle_scores < MAX_CELL_OBSTACLE_SCORE) & (
                F.max_pool2d(obstacle_scores[None], 3, 1, 1)[0] < MAX_NEIGHBOUR_OBSTACLE_SCORE
            )
            occupancy = occupancy.masked_fill(has_floor & is_clear & visible_mask, FREE)
        return occupancy.to(torch.int8)

    def decode_output(self, cameras: tuple[int, ...]) -> HeadOutput:
        """Decode the latest head output into detections and grids. `cameras` are the active indices."""
        visibility = self._visibility
        synchronize_stream(visibility.device)
        occupancy = self._occupancy.numpy().copy() if self._has_obstacles else None
        scores, peaks = self._peak_finder.read_peaks()
        return HeadOutput(
            visibility.grid,
            self._decode_detections(peaks),
            scores,
            visibility.get_coverage(cameras),
            occupancy,
        )

    def _decode_detections(self, peaks: np.ndarray) -> list[Detection]:
        if not len(peaks):
            return []
        grid, class_count = self._visibility.grid, len(self._classes)
        peaks = peaks[np.lexsort((peaks[:, 1], -peaks[:, 0]))].astype(np.float64)
        box = peaks[:, class_count + 3 :]
        centres = self._visibility.cell_centres[peaks[:, 1].astype(int)] + box[:, :2] * grid.cell_size
        clamped = np.minimum(box[:, 2:5], MAX_LOG_SIZE)
        log_sizes = np.maximum(clamped, -MAX_LOG_SIZE)
        sizes = np.exp(log_sizes)
        (x, y), (length, width, height) = centres.T, sizes.T
        squared_radius = (DUPLICATE_DISTANCE_RATIO * np.minimum(length, width)) ** 2
        is_near = (x[:, None] - x) ** 2 + (y[:, None] - y) ** 2 < np.minimum(
            squared_radius[:, None], squared_radius
        )
        is_first = is_near.argmax(0) == np.arange(len(peaks))
        yaw = np.arctan2(box[:, 6], box[:, 5]) / 2
        table = np.array([x, y, grid.z + height / 2, length, width, height, yaw, peaks[:, 0]])
        labels = map(self._classes.__getitem__, peaks[is_first, 2 : 2 + class_count].argmax(1).tolist())
        return list(map(Detection, labels, *table[:, is_first].tolist()))


def _mask_border_pixels(pixels: np.ndarray, config: ModelConfig) -> np.ndarray:
    """Replace the layer's border pixels with -1: a truncated obstacle there can be classified as floor."""
    frustum = config.build_frustum()
    row, column = np.divmod(pixels, frustum.columns)
    is_interior = (row > 0) & (row < frustum.rows - 1) & (column > 0) & (column < frustum.columns - 1)
    return np.where(is_interior, pixels, -1)
