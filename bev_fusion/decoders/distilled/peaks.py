"""Computes a distilled head's scores and their local maxima, and copies them to the host.

`peaks.cu` is the CUDA implementation of `PeakFinder`: change both together.
"""

import ctypes
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from delta_perception.cuda import KernelSource, load_kernel

MAX_PEAKS = 512
THREADS_PER_BLOCK = 256
COUNT_BYTES = 4


def get_peaks_source(class_count: int, channel_count: int) -> KernelSource:
    return KernelSource.from_file(
        Path(__file__).with_suffix(".cu"), "find_peaks", CLASSES=class_count, CHANNELS=channel_count
    )


class _PeakKernelArguments(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("output", "visible_mask", "scores", "peak_count", "peaks")),
        *((name, ctypes.c_int) for name in ("rows", "columns", "pitch", "capacity")),
        ("min_score", ctypes.c_float),
    )


class PeakFinder:
    """Finds the cells whose top class score is at least `min_score` and at least that of all 8 neighbours."""

    def __init__(self, class_count: int, min_score: float) -> None:
        self._class_count, self._min_score = class_count, min_score

    def submit_output(self, output: Tensor, visible_mask: Tensor) -> None:
        """Store `output`, `[channel, row, column]` with class logits first, and the `[row, column]` mask."""
        self._output, self._visible_mask = output, visible_mask

    def read_peaks(self) -> tuple[np.ndarray, np.ndarray]:
        """Return uint8 `[class, row, column]` percentages, and each top peak's score, cell and output."""
        scores = torch.where(
            self._visible_mask, self._output[: self._class_count].float().sigmoid().nan_to_num_(), 0
        )
        max_scores = scores.amax(0, keepdim=True) if self._class_count else torch.zeros_like(self._output[:1])
        is_peak = (max_scores >= self._min_score) & (max_scores == F.max_pool2d(max_scores, 3, 1, 1))
        cells = is_peak.flatten().nonzero()[:, 0]
        score, order = max_scores.flatten()[cells].sort(descending=True, stable=True)
        score, cells = score[:MAX_PEAKS], cells[order[:MAX_PEAKS]]
        table = torch.column_stack([score, cells.float(), self._output.flatten(1).T[cells].float()])
        return (scores * 100).round_().byte().contiguous().cpu().numpy(), table.cpu().numpy()


class CudaPeakFinder(PeakFinder):
    """The CUDA implementation of PeakFinder.

    `submit_output` only enqueues work, so a CUDA graph can capture it. Synchronize before `read_peaks`.
    """

    def __init__(
        self, class_count: int, min_score: float, output_shape: tuple[int, ...], device: torch.device
    ) -> None:
        super().__init__(class_count, min_score)
        channel_count, rows, columns = output_shape
        self._source = get_peaks_source(class_count, channel_count)
        # The peak count precedes the scores in one buffer, so that one copy transfers both.
        self._device_buffer = torch.zeros(
            COUNT_BYTES + class_count * rows * columns, dtype=torch.uint8, device=device
        )
        self._host_buffer = torch.zeros_like(self._device_buffer, device="cpu", pin_memory=True)
        self._peaks = torch.zeros(MAX_PEAKS, 2 + channel_count, pin_memory=True)
        count, scores = np.split(self._host_buffer.numpy(), [COUNT_BYTES])
        self._host_views = (
            count.view(np.int32),
            scores.reshape(class_count, rows, columns),
            self._peaks.numpy(),
        )

    def submit_output(self, output: Tensor, visible_mask: Tensor) -> None:
        channels_last = output.permute(1, 2, 0)
        if channels_last.dtype != torch.float16 or channels_last.stride(2) != 1:
            channels_last = channels_last.half().contiguous()
        super().submit_output(channels_last.permute(2, 0, 1), visible_mask)
        self._device_buffer[:COUNT_BYTES].zero_()
        tensors = (
            channels_last,
            visible_mask,
            self._device_buffer[COUNT_BYTES:],
            self._device_buffer,
            self._peaks,
        )
        arguments = _PeakKernelArguments(
            *(tensor.data_ptr() for tensor in tensors),
            *visible_mask.shape,
            channels_last.stride(1),
            MAX_PEAKS,
            self._min_score,
        )
        load_kernel(self._source, visible_mask.device).launch(
            -(-visible_mask.numel() // THREADS_PER_BLOCK), THREADS_PER_BLOCK, arguments
        )
        self._host_buffer.copy_(self._device_buffer, non_blocking=True)

    def read_peaks(self) -> tuple[np.ndarray, np.ndarray]:
        [count], scores, peaks = self._host_views
        # On overflow the kernel kept arbitrary peaks, not the top ones, so fall back to torch.
        return (scores.copy(), peaks[:count]) if count <= MAX_PEAKS else super().read_peaks()
