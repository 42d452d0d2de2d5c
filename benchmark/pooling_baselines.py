"""The baselines of the pooling benchmark. Each function returns the callable to time."""

import ctypes
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from bev_fusion.pooling import ScatterMap
from bev_fusion.pooling.points import ARRAY_NAMES, find_run_starts
from delta_perception.cuda import KernelSource, load_kernel

V2_THREADS = 256


class V2Arguments(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("depth", "feat", "out", *ARRAY_NAMES)),
        *((name, ctypes.c_int) for name in ("interval_count", "channels")),
    )


def bind_pool_v2(
    scatter_map: ScatterMap, depth: Tensor, feat: Tensor, tuned: bool = False
) -> Callable[[], Tensor]:
    """Bind only the BEVPoolv2 kernel: the empty cells are zeroed once, outside the timing."""
    channels, interval_count = feat.shape[-1], len(scatter_map.interval_starts)
    name = "pool_v2_tuned" if tuned else "pool_v2"
    source = KernelSource.from_file(Path(__file__).with_name("pooling_v2.cu"), name, HALF=feat.itemsize == 2)
    kernel = load_kernel(source, feat.device)
    out = feat.new_zeros(*scatter_map.bev_shape, channels)

    def run_pooling() -> Tensor:
        pointers = (tensor.data_ptr() for tensor in (depth, feat, out, *scatter_map.arrays))
        block_count = -(-interval_count * channels // V2_THREADS)
        kernel.launch(block_count, V2_THREADS, V2Arguments(*pointers, interval_count, channels))
        return out

    return run_pooling


def bind_sparse_product(scatter_map: ScatterMap, depth: Tensor, feat: Tensor) -> Callable[[], Tensor]:
    """Bind the product of a [cell, pixel] CSR matrix and `feat`. Gathering its values is not timed."""
    matrix = torch.sparse_csr_tensor(
        find_run_starts(scatter_map.ranks_bev, scatter_map.cell_count),
        scatter_map.ranks_feat,
        depth.flatten()[scatter_map.ranks_depth],
        (scatter_map.cell_count, scatter_map.pixel_count),
        check_invariants=False,
    )
    rows = feat.flatten(0, 3)
    out = feat.new_zeros(scatter_map.cell_count, feat.shape[-1])
    return lambda: torch.addmm(out, matrix, rows, beta=0, out=out).view(*scatter_map.bev_shape, -1)


def bind_index_add(scatter_map: ScatterMap) -> Callable[[Tensor, Tensor], Tensor]:
    """Bind pooling by `index_add_` and `index_select`, whose gradient is much faster than indexing's."""
    ranks_depth, ranks_feat, ranks_bev = (array.long() for array in scatter_map.arrays[:3])

    def run_pooling(depth: Tensor, feat: Tensor) -> Tensor:
        terms = depth.flatten().index_select(0, ranks_depth)[:, None] * feat.flatten(0, 3).index_select(
            0, ranks_feat
        )
        out = feat.new_zeros(scatter_map.cell_count, feat.shape[-1]).index_add_(0, ranks_bev, terms)
        return out.view(*scatter_map.bev_shape, -1)

    return run_pooling
