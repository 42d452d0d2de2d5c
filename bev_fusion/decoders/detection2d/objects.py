"""The default model's head: computes per-cell scores, finds their peaks, and builds detections.

From `find_peaks` on, this is the CPU implementation. `objects.cu` is the CUDA one: change both together.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from bev_fusion.decoders.detection2d.association import associate_observations
from bev_fusion.decoders.detection2d.observations import Observations
from bev_fusion.layout import CameraLayout
from bev_fusion.result import Detection

# Wider than the spacing of a frustum's points, so that no cell falls between them.
BLUR_SIGMA_M = 0.2
MIN_PEAK_SCORE = 0.15
MAX_PEAKS = 1024
CONFIDENCE_EXPONENT = 4.0
# The penalty for a camera that missed an object in view, relative to one high-confidence observation.
MISS_WEIGHT = 0.5
OCCLUDED_WEIGHT = 0.1
MAX_MISS_PENALTY = 0.75  # a wall can occlude an object from any number of cameras


class ObjectHead:
    def __init__(self, layout: CameraLayout, device: torch.device) -> None:
        self._layout = layout
        self.blur_sigma_m = max(BLUR_SIGMA_M, layout.grid.cell_size / 2)
        sigma = self.blur_sigma_m / layout.grid.cell_size
        radius = math.ceil(2.5 * sigma)
        taps = (-(torch.arange(-radius, radius + 1) / sigma).square() / 2).exp()
        self._taps = taps.to(device)

    def build_context(self, observations: Observations, class_ids: np.ndarray) -> np.ndarray:
        """Return the `[observation, class]` context, scaled to make peak heights independent of range."""
        gain = np.hypot(observations.range_sigma, self.blur_sigma_m) / self.blur_sigma_m
        return (observations.class_id[:, None] == class_ids) * (
            _calibrate_confidence(observations.score) * gain
        )[:, None]

    def compute_scores(self, pooled: Tensor, camera_counts: Tensor) -> Tensor:
        """Return `[class, row, column]`: the blurred score, averaged over the cameras covering a cell."""
        class_count, radius = len(pooled), len(self._taps) // 2
        taps = self._taps.expand(class_count, 1, -1).contiguous()
        blurred = F.conv2d(pooled[None], taps[:, :, None], padding=(0, radius), groups=class_count)
        return F.conv2d(blurred, taps[..., None], padding=(radius, 0), groups=class_count)[0] / camera_counts

    def find_peaks(self, scores: Tensor) -> tuple[np.ndarray, np.ndarray]:
        """Return the x and y of the local maxima of `scores`, `[peak, 2]`, and their channel indices."""
        padded = F.pad(scores, (1, 1, 1, 1))
        row_maxima = padded[..., :-2].maximum(padded[..., 1:-1]).maximum(padded[..., 2:])
        local_maxima = (
            row_maxima[:, :-2]
            .maximum(row_maxima[:, 1:-1])
            .maximum(row_maxima[:, 2:])
            .clamp_(min=MIN_PEAK_SCORE)
        )
        peak_indices = (scores >= local_maxima).flatten().nonzero()[:, 0]
        if len(peak_indices) > MAX_PEAKS:
            peak_indices = peak_indices[scores.flatten()[peak_indices].topk(MAX_PEAKS).indices]
        channels, cells = np.divmod(peak_indices.cpu().numpy(), scores[0].numel())
        return self._layout.grid.compute_cell_centres(cells), channels

    def build_detections(
        self,
        observations: Observations,
        peaks: np.ndarray,
        peak_class_ids: np.ndarray,
        cameras: Sequence[int],
        classes: Sequence[str],
    ) -> list[Detection]:
        """Return detections by descending score. `cameras` are the active cameras' indices in the layout."""
        members = associate_observations(observations, peaks, peak_class_ids)
        weights = members * observations.score
        positions = observations.fuse_positions(weights)
        scores = self._score_objects(observations, members, positions, cameras)
        sizes = weights @ observations.size / weights.sum(1, keepdims=True)
        best_observation = (weights / observations.range_sigma).argmax(1)
        yaws = (observations.yaw[best_observation] + np.pi / 2) % np.pi - np.pi / 2
        table = np.column_stack([positions, self._layout.grid.z + sizes[:, 2] / 2, sizes, yaws, scores])
        order = np.argsort(-scores, kind="stable")
        class_ids = observations.class_id[best_observation[order]].tolist()
        return [
            Detection(classes[class_id], *row)
            for class_id, row in zip(class_ids, table[order].tolist(), strict=True)
        ]

    def _score_objects(
        self, observations: Observations, members: np.ndarray, positions: np.ndarray, cameras: Sequence[int]
    ) -> np.ndarray:
        """Return each object's score. Observations raise it; cameras that cover it but missed it lower it."""
        camera_one_hot = (observations.camera_index[:, None] == np.asarray(cameras)).astype(float)
        missed = self._layout.compute_visibility(positions)[:, cameras] & (members @ camera_one_hot == 0)
        radial, lateral = observations.compute_offsets(positions)
        occlusion_half_width = (
            observations.size[:, 1] / 2 * (1 + radial / np.maximum(observations.distance, 0.1))
        )
        occluded = ((radial > 0) & (abs(lateral) < occlusion_half_width)) @ camera_one_hot > 0
        miss_penalty = (
            (missed * np.where(occluded, OCCLUDED_WEIGHT, MISS_WEIGHT)).sum(1).clip(max=MAX_MISS_PENALTY)
        )
        noisy_or = 1 - np.where(members, 1 - _calibrate_confidence(observations.score), 1).prod(1)
        support = members @ _calibrate_confidence(observations.score)
        return noisy_or * support / (support + miss_penalty)


def _calibrate_confidence(probability: np.ndarray) -> np.ndarray:
    """Calibrate DETR's overconfident `probability`: a single box at 0.84 gets a score of 0.5."""
    return probability**CONFIDENCE_EXPONENT
