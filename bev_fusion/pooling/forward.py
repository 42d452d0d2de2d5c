"""The two entry points of a full pooling pass. Both are differentiable."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from bev_fusion.pooling.operators import (
    apply_pool_operator,
    resolve_points,
    run_backward_pass,
    run_forward_pass,
    validate_layer,
)
from bev_fusion.pooling.points import ScatterPoints
from bev_fusion.pooling.scatter_map import ScatterMap
from bev_fusion.pooling.tiles import KernelChoice
from bev_fusion.pooling.transpose import move_channels
from delta_perception.errors import InputError

AUTOCAST_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


def pool(
    scatter_map: ScatterMap,
    depth: Tensor,
    feat: Tensor,
    *,
    depth_scale: float = 1.0,
    feat_scale: float = 1.0,
    kernel: KernelChoice = "auto",
) -> Tensor:
    """Sum `depth * depth_scale * feat * feat_scale` into the cells; a cell without points is zero.

    depth: [batch, camera, bin, row, column].
    feat: [batch, camera, row, column, channel].
    kernel: on a GPU, `resident` is for a working set that fits the L2 cache and `streaming` for a larger
        one. `general` is slower, but is compiled once for all channel counts.
    Returns [batch, z, y, x, channel] in the inputs' dtype, or in float16 for FP8.
    """
    depth, feat = promote_dtypes(depth, feat)
    scale = float(depth_scale * feat_scale)
    if not _is_traced(depth, feat):
        return _run_eager_pooling(depth, feat, _PoolCall(scatter_map, scale, kernel, channels_first=False))
    validate_layer(scatter_map, depth, feat, kernel)
    out: Tensor = apply_pool_operator(depth, feat, *scatter_map.arrays, scatter_map.bev_shape, scale, kernel)
    return out


def bev_pool(
    depth: Tensor,
    feat: Tensor,
    ranks_depth: Tensor,
    ranks_feat: Tensor,
    ranks_bev: Tensor,
    bev_feat_shape: Sequence[int],
    interval_starts: Tensor,
    interval_lengths: Tensor,
) -> Tensor:
    """Run `pool` with the arguments and the result layout of BEVDet's `bev_pool_v2`.

    The arrays may be new in every call. Those of a live `ScatterMap` use the faster tiled kernel.
    bev_feat_shape: (batch, z, y, x, channel).
    Returns [batch, channel, z, y, x], contiguous.
    """
    if len(bev_feat_shape) != 5 or feat.shape[-1:] != (bev_feat_shape[-1],):
        raise InputError(
            f"bev_feat_shape is {tuple(bev_feat_shape)} and feat has shape {tuple(feat.shape)}. "
            "Give (batch, z, y, x, channel) with feat's channel count."
        )
    arrays = (ranks_depth, ranks_feat, ranks_bev, interval_starts, interval_lengths)
    depth, feat = promote_dtypes(depth, feat)
    if not _is_traced(depth, feat):
        points = resolve_points(arrays, depth.shape, bev_feat_shape[:-1])
        return _run_eager_pooling(depth, feat, _PoolCall(points, 1.0, "auto", channels_first=True))
    out: Tensor = apply_pool_operator(depth, feat, *arrays, bev_feat_shape[:-1], 1.0, "auto")
    return out.movedim(-1, 1).contiguous()


def promote_dtypes(depth: Tensor, feat: Tensor) -> tuple[Tensor, Tensor]:
    """Cast both tensors to the autocast dtype if autocast is enabled, or to float32 if they differ."""
    if depth.dtype not in AUTOCAST_DTYPES or feat.dtype not in AUTOCAST_DTYPES:
        return depth, feat
    device_type = "cuda" if feat.is_cuda else "cpu"
    if torch.is_autocast_enabled(device_type):
        dtype = torch.get_autocast_dtype(device_type)
    elif depth.dtype != feat.dtype:
        dtype = torch.float32
    else:
        return depth, feat
    return depth.to(dtype), feat.to(dtype)


class _PoolCall(NamedTuple):
    points: ScatterPoints
    scale: float
    kernel: KernelChoice
    channels_first: bool

    def run(self, depth: Tensor, feat: Tensor) -> Tensor:
        out = run_forward_pass(self.points, depth, feat, self.scale, self.kernel)
        return move_channels(out, -1, 1) if self.channels_first else out


class _EagerPool(torch.autograd.Function):
    """The eager autograd equivalent of the operators, with half their Python overhead."""

    @staticmethod
    def forward(ctx: Any, depth: Tensor, feat: Tensor, call: _PoolCall) -> Tensor:
        ctx.call = call
        ctx.save_for_backward(depth, feat, *call.points.arrays)  # so that autograd detects in-place writes
        return call.run(depth, feat)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, out_gradient: Tensor) -> tuple[Tensor | None, ...]:
        depth, feat, *_ = ctx.saved_tensors
        if ctx.call.channels_first:
            out_gradient = move_channels(out_gradient, 1, -1)
        return *run_backward_pass(ctx.call.points, out_gradient, depth, feat, ctx.call.scale), None


def _run_eager_pooling(depth: Tensor, feat: Tensor, call: _PoolCall) -> Tensor:
    if torch.is_grad_enabled() and (depth.requires_grad or feat.requires_grad):
        out: Tensor = _EagerPool.apply(depth, feat, call)
        return out
    return call.run(depth, feat)


def _is_traced(depth: Tensor, feat: Tensor) -> bool:
    """Return whether a tracer must record the operator. Dispatching takes longer than the kernel."""
    return (
        torch.compiler.is_compiling()
        or type(depth) is not Tensor
        or type(feat) is not Tensor
        or torch._C._len_torch_dispatch_stack() > 0
        or torch.jit.is_tracing()
    )
