"""Pooling on a CPU: each cell is one weighted `embedding_bag` of feature rows, summed in float32 or wider."""

import torch
from torch import Tensor
from torch.nn import functional as F

from bev_fusion.pooling.points import PointsByPixel, ScatterPoints, expand_runs, find_run_starts
from bev_fusion.pooling.variants import get_output_dtype

VALUES_PER_CHUNK = 1 << 18  # keeps the gathered rows in the processor's cache
# Above this fraction of changed pixels, selecting their cells costs more than a full pass.
FULL_PASS_FRACTION = 0.25


def pool_all_cells(points: ScatterPoints, depth: Tensor, feat: Tensor, scale: float) -> Tensor:
    sums = _sum_runs(
        depth, feat, points.ranks_depth, points.ranks_feat, points.get_cached(_compute_cell_starts), scale
    )
    # Resized in place, because autograd would forbid callers to modify a view.
    return sums.resize_(*points.bev_shape, feat.shape[-1])


def pool_changed_cells(
    points: ScatterPoints, depth: Tensor, feat: Tensor, scale: float, changed: Tensor, out: Tensor
) -> Tensor:
    """Recompute the cells of `out` that a `changed` pixel contributes to, and return their mask."""
    by_pixel, starts = points.get_cached(PointsByPixel), points.get_cached(_compute_cell_starts)
    if changed.count_nonzero() > FULL_PASS_FRACTION * points.pixel_count:
        out.copy_(pool_all_cells(points, depth, feat, scale))
        flags = changed.reshape(-1, 1).float()
        counts = F.embedding_bag(points.ranks_feat, flags, starts, mode="sum", include_last_offset=True)
        return (counts > 0).view(points.bev_shape)
    changed_cells = torch.zeros(points.cell_count, dtype=torch.bool)
    changed_points = expand_runs(by_pixel.starts, changed.flatten().nonzero().squeeze(1))[0]
    changed_cells[by_pixel.ranks_bev[changed_points]] = True
    cells = changed_cells.nonzero().squeeze(1)
    point_indices, run_indices = expand_runs(starts, cells)
    ranks_depth, ranks_feat = (ranks.index_select(0, point_indices) for ranks in points.arrays[:2])
    sums = _sum_runs(depth, feat, ranks_depth, ranks_feat, find_run_starts(run_indices, len(cells)), scale)
    out.view(points.cell_count, -1).index_copy_(0, cells, sums)
    return changed_cells.view(points.bev_shape)


def compute_gradients(
    points: ScatterPoints, out_gradient: Tensor, depth: Tensor, feat: Tensor, scale: float
) -> tuple[Tensor, Tensor]:
    by_pixel = points.get_cached(PointsByPixel)
    cell_rows, pixel_rows = _flatten_leading_axes(out_gradient), _flatten_leading_axes(feat)
    feat_gradient = _sum_runs(
        depth, cell_rows, by_pixel.ranks_depth, by_pixel.ranks_bev, by_pixel.starts, scale
    )
    depth_gradient = cell_rows.new_zeros(points.depth_count)
    chunk_size = max(1, VALUES_PER_CHUNK // feat.shape[-1])
    for depths, pixels, cells in zip(*(ranks.split(chunk_size) for ranks in points.arrays[:3]), strict=True):
        products = (cell_rows.index_select(0, cells) * pixel_rows.index_select(0, pixels)).sum(1)
        depth_gradient.index_add_(0, depths, products, alpha=scale)
    return depth_gradient.view(depth.shape).to(depth.dtype), feat_gradient.view(feat.shape).to(feat.dtype)


def get_accumulator_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def _compute_cell_starts(points: ScatterPoints) -> Tensor:
    return find_run_starts(points.ranks_bev, points.cell_count)


def _flatten_leading_axes(values: Tensor) -> Tensor:
    return values.reshape(-1, values.shape[-1]).to(get_accumulator_dtype(values.dtype)).contiguous()


def _sum_runs(
    depth: Tensor, rows: Tensor, ranks_depth: Tensor, ranks_row: Tensor, starts: Tensor, scale: float
) -> Tensor:
    weights = depth.flatten().index_select(0, ranks_depth).to(get_accumulator_dtype(depth.dtype))
    sums = F.embedding_bag(
        ranks_row,
        _flatten_leading_axes(rows),
        starts,
        mode="sum",
        per_sample_weights=weights,
        include_last_offset=True,
    )
    return (sums if scale == 1 else sums.mul_(scale)).to(get_output_dtype(rows.dtype))
