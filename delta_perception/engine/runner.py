"""The interface that the CPU and GPU backends implement to run an execution plan."""

from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from delta_perception.engine.layers import EngineLayer

STORE_ALL = -1.0  # a threshold that every difference exceeds
SEGMENT_PIXELS = 32


@dataclass(frozen=True)
class FrameReport:
    """Statistics of one frame.

    dense: every pixel of every layer was computed.
    work_share: the multiplications done in the sparse layers, as a fraction of those of a dense pass.
    moving_share: the fraction of the input images' 32-pixel row segments that contained a changed pixel.
    overflowed: a value exceeded the range of fp16.
    """

    dense: bool
    work_share: float
    moving_share: float
    overflowed: bool = False


class PlanRunner(Protocol):
    max_sparse_work_share: float
    """The work share above which a dense pass is faster."""

    def set_thresholds(self, thresholds: NDArray[np.float64], dilation: int, refresh_frames: int) -> None:
        """Set `thresholds`, `[layer, camera]`. The other parameters are those of `Thresholds`."""

    def reset(self) -> None:
        """Reset the frame counter. The next frame must be dense."""

    def run(self, dense: bool) -> tuple[list[Any], FrameReport]:
        """Process the input buffers. The returned outputs are valid until the next frame."""

    def get_layer_state(self, layer: EngineLayer) -> Tensor:
        """Return a view of the state of `layer`, `[camera, channel, row, column]`."""

    def get_change_mask(self, layer: EngineLayer) -> Tensor:
        """Return the pixels that the last sparse frame stored, `[camera, row, column]`.

        `layer` must be a camera input or an output.
        """

    def count_state_bytes(self) -> int: ...
