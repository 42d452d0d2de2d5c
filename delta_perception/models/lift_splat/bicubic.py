"""GPU resizing that is bit-exact with Pillow's antialiased bicubic filter."""

import ctypes
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from delta_perception.cameras import Frame
from delta_perception.cameras.encodings import ENCODINGS, EncodingFamily
from delta_perception.cameras.upload import upload_array
from delta_perception.cuda import KernelSource, load_kernel

FRACTION_BITS = 22
THREADS_PER_BLOCK = 256
RGB = ENCODINGS["rgb8"]
FILTER_AXIS_SOURCE = KernelSource.from_file(
    Path(__file__).with_suffix(".cu"), "filter_axis", FRACTION_BITS=FRACTION_BITS
)


class _FilterArguments(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("image", "first_indices", "weights", "out")),
        *(
            (name, ctypes.c_int)
            for name in ("rows", "columns", "tap_count", "is_vertical", "image_columns", "channel_count")
        ),
        ("channel_offsets", ctypes.c_int * 3),
    )


def compute_filter_taps(size: int, new_size: int) -> tuple[np.ndarray, np.ndarray]:
    """Return each output pixel's first input index, and the fixed-point weights `[output pixel, tap]`."""
    scale = size / new_size
    filter_scale = max(scale, 1.0)
    centres = (np.arange(new_size) + 0.5) * scale
    tap_count = min(int(np.ceil(4 * filter_scale)) + 1, size)
    first_indices = (centres - 2 * filter_scale + 0.5).astype(int).clip(0, size - tap_count)
    x = abs(first_indices[:, None] + np.arange(tap_count) + 0.5 - centres[:, None]) / filter_scale
    weights = np.where(x < 1, (1.5 * x - 2.5) * x * x + 1, (((x - 5) * x + 8) * x - 4) * -0.5 * (x < 2))
    weights *= 2**FRACTION_BITS / weights.sum(1, keepdims=True)
    return first_indices.astype(np.int32), (weights + np.copysign(0.5, weights)).astype(np.int32)


class GpuBicubicResizer:
    """Computes the last `kept_rows` rows of the resized image. Sizes are height and width."""

    def __init__(
        self, size: tuple[int, int], new_size: tuple[int, int], kept_rows: int, device: torch.device
    ) -> None:
        vertical, horizontal = (
            compute_filter_taps(old_side, new_side) for old_side, new_side in zip(size, new_size, strict=True)
        )
        self._top, self._width = int(vertical[0][-kept_rows]), size[1]
        self._horizontal_taps = [torch.tensor(array, device=device) for array in horizontal]
        self._vertical_taps = [
            torch.tensor(array[-kept_rows:], device=device)
            for array in (vertical[0] - self._top, vertical[1])
        ]
        self._intermediate = torch.empty(
            size[0] - self._top, new_size[1], 3, dtype=torch.uint8, device=device
        )
        self._kernel = load_kernel(FILTER_AXIS_SOURCE, self._intermediate.device)

    def __call__(self, frame: Frame, out: Tensor) -> None:
        encoding = ENCODINGS[frame.encoding]
        if encoding.family != EncodingFamily.PLAIN or encoding.bit_depth != 8:
            encoding, image = RGB, upload_array(frame.to_rgb(), out.device)
        else:
            image = (
                upload_array(frame.pixels, out.device) if frame.device_pixels is None else frame.device_pixels
            )
        first_row = image.data_ptr() + self._top * self._width * encoding.channel_count
        self._filter_axis(
            first_row,
            self._horizontal_taps,
            self._intermediate,
            0,
            self._width,
            encoding.channel_count,
            encoding.channel_offsets,
        )
        self._filter_axis(
            self._intermediate.data_ptr(),
            self._vertical_taps,
            out,
            1,
            out.shape[1],
            RGB.channel_count,
            RGB.channel_offsets,
        )

    def _filter_axis(self, image_address: int, taps: list[Tensor], out: Tensor, *layout: object) -> None:
        assert out.is_contiguous()
        rows, columns, _ = out.shape
        pointers = (tensor.data_ptr() for tensor in (*taps, out))
        arguments = _FilterArguments(image_address, *pointers, rows, columns, taps[1].shape[1], *layout)
        self._kernel.launch(-(-rows * columns // THREADS_PER_BLOCK), THREADS_PER_BLOCK, arguments)
