"""Launches runs.cu: pooling from index arrays that have no PoolingPlan, and the gradients."""

import ctypes

import torch
from torch import Tensor

from bev_fusion.pooling.points import PointsByPixel, ScatterPoints, find_run_starts
from bev_fusion.pooling.variants import get_output_dtype, load_variant_kernel, select_variant

WARPS_PER_BLOCK, THREADS_PER_BLOCK = 4, 128


class IntervalArguments(ctypes.Structure):
    """Mirrors `Arguments` in runs.cu."""

    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("depth", "rows", "out", "ranks_depth", "ranks_row")),
        *((name, ctypes.c_void_p) for name in ("run_starts", "run_lengths", "ranks_out", "feat", "products")),
        *((name, ctypes.c_void_p) for name in ("depth_starts", "points_by_depth", "depth_gradient")),
        *((name, ctypes.c_uint) for name in ("run_count", "point_count", "depth_count")),
        *((name, ctypes.c_uint) for name in ("row_count", "out_count", "channels", "channel_tile_count")),
        ("scale", ctypes.c_float),
    )


class PointsByDepth:
    """Indices into `PointsByPixel`, sorted by depth index."""

    def __init__(self, points: ScatterPoints) -> None:
        ranks, order = points.get_cached(PointsByPixel).ranks_depth.sort(stable=True)
        self.starts, self.order = find_run_starts(ranks, points.depth_count), order.int()


def pool_intervals(points: ScatterPoints, depth: Tensor, feat: Tensor, scale: float) -> Tensor:
    depth, feat = depth.contiguous(), feat.contiguous()
    variant, channel_tile_count = select_variant(feat)
    out = feat.new_zeros((*points.bev_shape, feat.shape[-1]), dtype=get_output_dtype(feat.dtype))
    if interval_count := len(points.interval_starts):
        arguments = IntervalArguments(
            depth=depth.data_ptr(),
            rows=feat.data_ptr(),
            out=out.data_ptr(),
            ranks_depth=points.ranks_depth.data_ptr(),
            ranks_row=points.ranks_feat.data_ptr(),
            run_starts=points.interval_starts.data_ptr(),
            run_lengths=points.interval_lengths.data_ptr(),
            ranks_out=points.ranks_bev.data_ptr(),
            run_count=interval_count,
            point_count=points.point_count,
            depth_count=points.depth_count,
            row_count=points.pixel_count,
            out_count=points.cell_count,
            channels=feat.shape[-1],
            scale=scale,
        )
        kernel = load_variant_kernel("pool_intervals", variant, feat.device)
        kernel.launch(
            (-(-interval_count // WARPS_PER_BLOCK), channel_tile_count), THREADS_PER_BLOCK, arguments
        )
    return out


def compute_gradients(
    points: ScatterPoints, out_gradient: Tensor, depth: Tensor, feat: Tensor, scale: float
) -> tuple[Tensor, Tensor]:
    out_gradient, depth, feat = out_gradient.contiguous(), depth.contiguous(), feat.contiguous()
    variant, channel_tile_count = select_variant(feat, out_gradient)
    by_pixel, by_depth = points.get_cached(PointsByPixel), points.get_cached(PointsByDepth)
    depth_gradient, feat_gradient = depth.new_empty(depth.shape), feat.new_empty(feat.shape)
    # A point whose pixel is out of range belongs to no warp, so its product must be initialised.
    products = feat.new_zeros((channel_tile_count, points.point_count), dtype=torch.float32)
    arguments = IntervalArguments(
        depth=depth.data_ptr(),
        rows=out_gradient.data_ptr(),
        out=feat_gradient.data_ptr(),
        ranks_depth=by_pixel.ranks_depth.data_ptr(),
        ranks_row=by_pixel.ranks_bev.data_ptr(),
        run_starts=by_pixel.starts.data_ptr(),
        feat=feat.data_ptr(),
        products=products.data_ptr(),
        depth_starts=by_depth.starts.data_ptr(),
        points_by_depth=by_depth.order.data_ptr(),
        depth_gradient=depth_gradient.data_ptr(),
        run_count=points.pixel_count,
        point_count=points.point_count,
        depth_count=points.depth_count,
        row_count=points.cell_count,
        out_count=points.pixel_count,
        channels=feat.shape[-1],
        channel_tile_count=channel_tile_count,
        scale=scale,
    )
    pixel_block_count, depth_block_count = (
        -(-points.pixel_count // WARPS_PER_BLOCK),
        -(-points.depth_count // THREADS_PER_BLOCK),
    )
    load_variant_kernel("compute_feat_gradients", variant, feat.device).launch(
        (pixel_block_count, channel_tile_count), THREADS_PER_BLOCK, arguments
    )
    load_variant_kernel("compute_depth_gradients", variant, feat.device).launch(
        depth_block_count, THREADS_PER_BLOCK, arguments
    )
    return depth_gradient, feat_gradient
