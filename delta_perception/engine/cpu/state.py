"""A layer's stored output on the CPU."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from delta_perception.engine.layers import LayerShape

PixelIndices = NDArray[np.int64]


class CpuLayerState:
    """A layer's state. `rows` is `[pixel, channel]`, plus a last row of zeros that padding taps read."""

    def __init__(self, shape: LayerShape, dtype: torch.dtype) -> None:
        self.shape = shape
        self.rows = torch.zeros(shape.pixel_count + 1, shape.channels, dtype=dtype)
        self.image = self.rows[:-1].view(*shape.mask_shape, shape.channels).permute(0, 3, 1, 2)
        self.change_mask = np.zeros(shape.mask_shape, dtype=bool)

    def update(self, pixels: PixelIndices, values: Tensor, thresholds: NDArray[np.float64]) -> None:
        """Store and flag the `pixels` that changed by more than their camera's threshold, or are NaN."""
        index = torch.from_numpy(pixels)
        change = self.rows.index_select(0, index).sub_(values).abs_().amax(dim=1).numpy()
        changed_indices = np.flatnonzero(
            ~(change <= thresholds[pixels // (self.shape.height * self.shape.width)])
        )
        if len(changed_indices) < len(pixels):
            pixels, values = (
                pixels[changed_indices],
                values.index_select(0, torch.from_numpy(changed_indices)),
            )
        self.rows.numpy()[pixels] = values.numpy()
        self.change_mask.reshape(-1)[pixels] = True
