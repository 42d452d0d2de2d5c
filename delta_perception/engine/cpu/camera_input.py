"""Detects the changed pixels of the input images, and stores them in the input layer's state."""

from functools import reduce

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from delta_perception.engine.cpu.state import CpuLayerState
from delta_perception.engine.layers import CameraInputLayer
from delta_perception.engine.runner import SEGMENT_PIXELS
from delta_perception.engine.thresholds import (
    NOISE_BASELINE_COLUMNS,
    NOISE_STEPS,
    SAMPLES_PER_AXIS,
    THRESHOLD_PER_NOISE,
)


class CpuChangeDetector:
    """Change detection for one camera input. Call `detect_changes`, then one of the `store_*` methods."""

    def __init__(self, layer: CameraInputLayer, state: CpuLayerState) -> None:
        self._layer = layer
        self._state = state
        self._stored_image = state.image.permute(0, 2, 3, 1)
        # Tiled along a row, since torch is slow over an innermost axis of three.
        self._scale, self._bias = (
            constant.to(state.rows.dtype).repeat(layer.shape.width) for constant in (layer.scale, layer.bias)
        )
        self._image, self._difference = (
            torch.empty_like(self._stored_image),
            torch.empty_like(self._stored_image),
        )

    def detect_changes(self, frames: Tensor, contrast_fractions: NDArray[np.float64]) -> float:
        """Compare `frames` with the state. Return the fraction of row segments with a changed pixel.

        `contrast_fractions` is each camera's threshold relative to its contrast.
        """
        self._image.copy_(frames.permute(self._layer.axis_order).permute(0, 2, 3, 1))
        self._image.flatten(2).mul_(self._scale).add_(self._bias)
        torch.sub(self._image, self._stored_image, out=self._difference)
        thresholds = compute_image_thresholds(
            self._image, self._difference, contrast_fractions[: len(self._image)]
        )
        max_difference = reduce(np.maximum, np.moveaxis(self._difference.abs_().numpy(), 3, 0))
        self._exceeds_threshold = ~(max_difference <= thresholds[:, None, None].astype(max_difference.dtype))
        self._is_different = max_difference != 0
        segments = np.packbits(self._exceeds_threshold, axis=2)
        starts = np.arange(0, segments.shape[2], SEGMENT_PIXELS // 8)
        return float((np.bitwise_or.reduceat(segments, starts, axis=2) != 0).mean())

    def store_all_pixels(self) -> None:
        self._stored_image.copy_(self._image)

    def store_changed_pixels(self, dilation: int, refreshed_rows: NDArray[np.bool_]) -> None:
        update_mask = _dilate_mask(self._exceeds_threshold, dilation) | refreshed_rows[:, None]
        self._state.change_mask = update_mask & self._is_different | self._exceeds_threshold
        pixels = np.flatnonzero(self._state.change_mask)
        self._state.rows.numpy()[pixels] = self._image.flatten(0, 2).numpy().take(pixels, axis=0)


def compute_image_thresholds(
    image: Tensor, difference: Tensor, contrast_fractions: NDArray[np.float64]
) -> NDArray[np.float64]:
    """Return each camera's threshold: its `contrast_fractions` entry times its contrast, raised for noise.

    `image` and `difference` are `[camera, row, column, channel]`.
    """
    height, width = image.shape[1:3]
    sample_centres = 2 * np.arange(SAMPLES_PER_AXIS) + 1
    rows, columns = (
        sample_centres[:, None] * height // (2 * SAMPLES_PER_AXIS),
        sample_centres * width // (2 * SAMPLES_PER_AXIS),
    )

    def sample_pixels(values: Tensor, columns: NDArray[np.int64]) -> NDArray[np.float64]:
        return values.numpy()[:, rows, columns].reshape(len(values), -1).astype(np.float64)

    with np.errstate(invalid="ignore"):  # NaN is intended to count as a change
        values = sample_pixels(image, columns)
        base = contrast_fractions * np.abs(values - values.mean(axis=1, keepdims=True)).mean(axis=1)
        noise = np.abs(
            sample_pixels(difference, columns)
            - sample_pixels(difference, (columns + NOISE_BASELINE_COLUMNS) % width)
        )
        levels = base[:, None] * (1 + np.arange(NOISE_STEPS) / NOISE_STEPS)
        median_is_above = (noise[:, None] * THRESHOLD_PER_NOISE > levels[:, :, None]).mean(axis=2) > 0.5
    return np.where(contrast_fractions > 0, base * (1 + median_is_above.mean(axis=1)), contrast_fractions)


def _dilate_mask(mask: NDArray[np.bool_], radius: int) -> NDArray[np.bool_]:
    for axis in (1, 2):
        source, mask = np.moveaxis(mask, axis, 0), mask.copy()
        dilated = np.moveaxis(mask, axis, 0)
        for offset in range(1, radius + 1):
            dilated[offset:] |= source[:-offset]
            dilated[:-offset] |= source[offset:]
    return mask
