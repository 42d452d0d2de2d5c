"""Selects the kernel specialisation for a call. rows.cuh documents the macros."""

from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from bev_fusion.pooling import plan
from delta_perception.cuda import CudaKernel, KernelSource, load_kernel

DTYPE_CODES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2, torch.float8_e4m3fn: 3}
CHANNELS_PER_PAIR, MAX_PAIR_COUNT = 16, 5
KERNEL_FILES = {
    "pool_tiles": "tiles.cu",
    "reduce_splits": "tiles.cu",
    "find_changes": "changes.cu",
    "pool_changes": "changes.cu",
    "pool_intervals": "runs.cu",
    "compute_feat_gradients": "runs.cu",
    "compute_depth_gradients": "runs.cu",
}


class KernelVariant(NamedTuple):
    """The compile-time parameters of a pooling kernel."""

    dtype: torch.dtype
    pair_count: int
    aligned: bool
    streaming: bool

    def get_kernel_source(self, kernel_name: str) -> KernelSource:
        return KernelSource.from_file(
            Path(__file__).with_name(KERNEL_FILES[kernel_name]),
            kernel_name,
            DTYPE=DTYPE_CODES[self.dtype],
            PAIR_COUNT=self.pair_count,
            ALIGNED=self.aligned,
            STREAMING=self.streaming,
            WARPS_PER_BLOCK=plan.WARPS_PER_BLOCK,
        )


def select_variant(
    feat: Tensor, *other_tensors: Tensor, streaming: bool = False
) -> tuple[KernelVariant, int]:
    """Return the variant and channel tile count for contiguous tensors of one dtype and channel count."""
    channels = feat.shape[-1]
    pair_count, channel_tile_count = _partition_channels(channels)
    address_bits = feat.data_ptr()
    for tensor in other_tensors:
        address_bits |= tensor.data_ptr()
    aligned = channels == channel_tile_count * pair_count * CHANNELS_PER_PAIR and address_bits % 16 == 0
    return KernelVariant(feat.dtype, pair_count, aligned, streaming), channel_tile_count


def select_general_variant(feat: Tensor) -> tuple[KernelVariant, int]:
    channel_tile_count = -(-feat.shape[-1] // CHANNELS_PER_PAIR)
    return KernelVariant(feat.dtype, 1, aligned=False, streaming=False), channel_tile_count


@cache
def _partition_channels(channels: int) -> tuple[int, int]:
    """Return the pairs per lane and the channel tile count.

    Wide tiles that divide `channels` exactly are preferred; otherwise the tile count is minimised.
    """
    for pair_count in range(MAX_PAIR_COUNT, 2, -1):
        if channels % (pair_count * CHANNELS_PER_PAIR) == 0:
            return pair_count, channels // (pair_count * CHANNELS_PER_PAIR)
    channel_tile_count = -(-channels // (CHANNELS_PER_PAIR * MAX_PAIR_COUNT))
    return -(-channels // (CHANNELS_PER_PAIR * channel_tile_count)), channel_tile_count


@cache
def load_variant_kernel(name: str, variant: KernelVariant, device: torch.device) -> CudaKernel:
    return load_kernel(variant.get_kernel_source(name), device)


def get_output_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float16 if dtype == torch.float8_e4m3fn else dtype
