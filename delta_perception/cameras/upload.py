"""Host-to-device copies through pinned memory.

Copies are queued on the current stream, which is the default stream in every thread, so kernels launched
there later are ordered after them. Torch reuses a pinned block only after its copies have completed.
"""

import numpy as np
import torch
from torch import Tensor

from delta_perception.sync.pending_image import THREAD_POOL


class ThreadedUpload:
    """Uploads on one worker thread: more would contend for the GIL with the next image's callback."""

    def __init__(self, values: np.ndarray, device: torch.device) -> None:
        self._future = THREAD_POOL.submit(upload_array, values, device)

    def done(self) -> bool:
        return self._future.done()

    def result(self) -> Tensor:
        return self._future.result()


def upload_array(values: np.ndarray, device: torch.device) -> Tensor:
    """Copy `values` to `device` as uint8 `[row, byte]`, without row padding."""
    pinned = torch.empty(len(values), values.nbytes // len(values), dtype=torch.uint8, pin_memory=True)
    np.copyto(pinned.numpy().view(values.dtype).reshape(values.shape), values)
    return pinned.to(device, non_blocking=True)
