"""Converts between channels-last and channels-first.

On a GPU, torch's generic copy takes several times as long as pooling.
"""

import ctypes
from pathlib import Path

import torch
from torch import Tensor

from delta_perception.cuda import KernelSource, load_kernel

TILE_SIZE, THREADS_PER_BLOCK = 32, 128
KERNEL_SOURCES = {
    element_bytes: KernelSource.from_file(
        Path(__file__).with_name("transpose.cu"), "transpose_matrices", ELEMENT_BYTES=element_bytes
    )
    for element_bytes in (2, 4)
}


class TransposeArguments(ctypes.Structure):
    """Mirrors `Arguments` in transpose.cu."""

    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("source", "out")),
        *((name, ctypes.c_uint) for name in ("rows", "columns")),
    )


def move_channels(grids: Tensor, source: int, destination: int) -> Tensor:
    """Return a copy equal to `grids.movedim(source, destination).contiguous()`, for axis -1 to 1 or back."""
    moved = grids.movedim(source, destination)
    if not (grids.is_cuda and grids.is_contiguous()):
        return moved.clone(memory_format=torch.contiguous_format)
    batch_size, channels = grids.shape[0], grids.shape[source]
    cell_count = grids.numel() // (batch_size * channels)
    rows, columns = (channels, cell_count) if source == 1 else (cell_count, channels)
    out = grids.new_empty(moved.shape)
    arguments = TransposeArguments(grids.data_ptr(), out.data_ptr(), rows, columns)
    block_count = batch_size * -(-rows // TILE_SIZE) * -(-columns // TILE_SIZE)
    load_kernel(KERNEL_SOURCES[grids.itemsize], grids.device).launch(
        block_count, THREADS_PER_BLOCK, arguments
    )
    return out
