"""Pooling as `torch.library` operators, which autograd and `torch.compile` can trace."""

from collections.abc import Sequence
from typing import Any, get_args
from weakref import ref

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from bev_fusion.pooling import cpu, runs
from bev_fusion.pooling.points import ScatterPoints
from bev_fusion.pooling.scatter_map import ScatterMap, is_capturing
from bev_fusion.pooling.tiles import KernelChoice, TiledPass
from bev_fusion.pooling.variants import DTYPE_CODES, get_output_dtype
from delta_perception.errors import InputError

KERNEL_CHOICES = get_args(KernelChoice)
CPU_DTYPES = (*DTYPE_CODES, torch.float64)
MAX_CHANNELS = 65_536

# Maps ranks_bev to the arrays and shapes of its last successful validation, which synchronises with the GPU.
_validation_cache = WeakIdKeyDictionary()


def run_forward_pass(
    points: ScatterPoints, depth: Tensor, feat: Tensor, scale: float, kernel: KernelChoice
) -> Tensor:
    """Validate and pool as the operator does, without the dispatcher's overhead."""
    validate_layer(points, depth, feat, kernel)
    if not feat.is_cuda:
        return cpu.pool_all_cells(points, depth, feat, scale)
    if not isinstance(points, ScatterMap):
        return runs.pool_intervals(points, depth, feat, scale)
    tiled_pass = points.get_cached(TiledPass)
    out = feat.new_empty((*points.bev_shape, feat.shape[-1]), dtype=get_output_dtype(feat.dtype))
    tiled_pass.pool_all_cells(
        depth, feat, out, tiled_pass.allocate_partial_sums(feat.shape[-1]), scale, kernel
    )
    return out


def run_backward_pass(
    points: ScatterPoints, out_gradient: Tensor, depth: Tensor, feat: Tensor, scale: float
) -> tuple[Tensor, Tensor]:
    gradient_format = (out_gradient.dtype, out_gradient.device, out_gradient.shape[-1])
    if gradient_format != (feat.dtype, feat.device, feat.shape[-1]):
        raise InputError(
            f"A gradient of {out_gradient.dtype} on {out_gradient.device} with {out_gradient.shape[-1]} "
            f"channels does not match feat of {feat.dtype} on {feat.device} with {feat.shape[-1]}. All three "
            "must match, so train in float32, float16 or bfloat16 rather than FP8."
        )
    return (runs if feat.is_cuda else cpu).compute_gradients(points, out_gradient, depth, feat, scale)


def validate_layer(points: ScatterPoints, depth: Tensor, feat: Tensor, kernel: KernelChoice) -> None:
    if depth.shape != points.depth_shape or feat.shape[:-1] != points.pixel_shape:
        raise InputError(
            f"depth has shape {tuple(depth.shape)} and feat {tuple(feat.shape)}, but the map is for "
            f"{points.depth_shape} and {points.pixel_shape} plus channels. Rebuild the map."
        )
    if kernel not in KERNEL_CHOICES:
        raise InputError(f"Unknown kernel {kernel!r}. Use {', '.join(KERNEL_CHOICES)}.")
    validate_operands(points, depth, feat)


def validate_operands(points: ScatterPoints, depth: Tensor, feat: Tensor) -> None:
    if not depth.device == feat.device == points.device:
        raise InputError(
            f"depth is on {depth.device}, feat on {feat.device} and the map on {points.device}. "
            "Move them to one device."
        )
    if depth.dtype != feat.dtype or feat.dtype not in (DTYPE_CODES if feat.is_cuda else CPU_DTYPES):
        raise InputError(
            f"depth is {depth.dtype} and feat {feat.dtype}. Give both one floating-point type: float32, "
            "float16, bfloat16 or float8_e4m3fn, or on a CPU float64."
        )
    if not 1 <= feat.shape[-1] <= MAX_CHANNELS:
        raise InputError(f"feat has {feat.shape[-1]:,} channels. Give it 1 to {MAX_CHANNELS:,}.")


def resolve_points(
    arrays: Sequence[Tensor], depth_shape: Sequence[int], bev_shape: Sequence[int]
) -> ScatterPoints:
    """Return the points of the ScatterMap that owns `arrays`, or else new points built from `arrays`.

    New points are validated, except during CUDA graph capture.
    """
    if scatter_map := ScatterMap.find_owner(arrays, depth_shape, bev_shape):
        return scatter_map
    points = ScatterPoints(arrays, depth_shape, bev_shape)
    if is_capturing(points.device):
        return points
    if any(array.is_inference() for array in arrays):  # inference tensors have no version counter
        points.validate_values(arrays)
        return points
    state = (points.depth_shape, points.bev_shape, *(array._version for array in arrays))
    cached_state, cached_references = _validation_cache.get(arrays[2], (None, ()))
    if state != cached_state or any(
        reference() is not array for reference, array in zip(cached_references, arrays, strict=True)
    ):
        points.validate_values(arrays)
        _validation_cache[arrays[2]] = state, [ref(array) for array in arrays]
    return points


@torch.library.custom_op("bev_fusion::bev_pool", mutates_args=())
def apply_pool_operator(
    depth: Tensor,
    feat: Tensor,
    ranks_depth: Tensor,
    ranks_feat: Tensor,
    ranks_bev: Tensor,
    interval_starts: Tensor,
    interval_lengths: Tensor,
    bev_shape: Sequence[int],
    scale: float,
    kernel: str,
) -> Tensor:
    arrays = (ranks_depth, ranks_feat, ranks_bev, interval_starts, interval_lengths)
    return run_forward_pass(resolve_points(arrays, depth.shape, bev_shape), depth, feat, scale, kernel)  # type: ignore[arg-type]


@torch.library.custom_op("bev_fusion::bev_pool_backward", mutates_args=())
def apply_gradient_operator(
    out_gradient: Tensor,
    depth: Tensor,
    feat: Tensor,
    ranks_depth: Tensor,
    ranks_feat: Tensor,
    ranks_bev: Tensor,
    interval_starts: Tensor,
    interval_lengths: Tensor,
    scale: float,
) -> tuple[Tensor, Tensor]:
    arrays = (ranks_depth, ranks_feat, ranks_bev, interval_starts, interval_lengths)
    points = resolve_points(arrays, depth.shape, out_gradient.shape[:-1])
    validate_layer(points, depth, feat, "auto")
    return run_backward_pass(points, out_gradient, depth, feat, scale)


@apply_pool_operator.register_fake
def _allocate_fake_output(depth: Tensor, feat: Tensor, *other_arguments: Any) -> Tensor:
    *_, bev_shape, _, _ = other_arguments
    return feat.new_empty((*bev_shape, feat.shape[-1]), dtype=get_output_dtype(feat.dtype))


@apply_gradient_operator.register_fake
def _allocate_fake_gradients(
    out_gradient: Tensor, depth: Tensor, feat: Tensor, *other_arguments: Any
) -> tuple[Tensor, Tensor]:
    return depth.new_empty(depth.shape), feat.new_empty(feat.shape)


def _save_backward_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    *tensors, _, ctx.scale, _ = inputs
    ctx.save_for_backward(*tensors)


def _compute_input_gradients(ctx: Any, out_gradient: Tensor) -> tuple[Tensor | None, ...]:
    return *apply_gradient_operator(out_gradient, *ctx.saved_tensors, ctx.scale), *[None] * 8


apply_pool_operator.register_autograd(_compute_input_gradients, setup_context=_save_backward_inputs)
