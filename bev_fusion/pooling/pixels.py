"""Pooling of a sparse layer, in which only a few pixels are non-zero."""

import torch
from torch import Tensor

from bev_fusion.pooling.cpu import get_accumulator_dtype
from bev_fusion.pooling.forward import pool, promote_dtypes
from bev_fusion.pooling.operators import validate_operands
from bev_fusion.pooling.points import PointsByPixel, expand_runs, is_ray_aligned
from bev_fusion.pooling.scatter_map import ScatterMap
from bev_fusion.pooling.variants import get_output_dtype
from delta_perception.errors import InputError


def pool_pixels(scatter_map: ScatterMap, pixels: Tensor, depth: Tensor, feat: Tensor) -> Tensor:
    """Pool a layer given as its non-zero pixels. On a CPU, only the points of those pixels are read.

    pixels: [pixel], distinct indices into the flattened [batch, camera, row, column].
    depth: [pixel, bin].
    feat: [pixel, channel].
    Returns [batch, z, y, x, channel].
    """
    _validate_pixels(scatter_map, pixels, depth, feat)
    depth, feat = promote_dtypes(depth, feat)
    validate_operands(scatter_map, depth, feat)
    pixels = pixels.to(feat.device, torch.int64)
    if feat.is_cuda or not scatter_map.get_cached(is_ray_aligned):
        return pool(scatter_map, *_to_dense_layer(scatter_map, pixels, depth, feat), kernel="general")

    by_pixel = scatter_map.get_cached(PointsByPixel)
    point_indices, run_indices = expand_runs(by_pixel.starts, pixels)
    accumulator_dtype = get_accumulator_dtype(feat.dtype)
    weights = depth.to(accumulator_dtype)[
        run_indices, scatter_map.compute_bin_indices(by_pixel.ranks_depth[point_indices])
    ]
    out = torch.zeros(scatter_map.cell_count, feat.shape[-1], dtype=accumulator_dtype)
    out.index_add_(
        0,
        by_pixel.ranks_bev[point_indices].long(),
        weights[:, None] * feat.to(accumulator_dtype)[run_indices],
    )
    return out.to(get_output_dtype(feat.dtype)).view(*scatter_map.bev_shape, -1)


def _to_dense_layer(
    scatter_map: ScatterMap, pixels: Tensor, depth: Tensor, feat: Tensor
) -> tuple[Tensor, Tensor]:
    batch, cameras, bins, rows, columns = scatter_map.depth_shape
    image_size = rows * columns
    dense_depth = depth.new_zeros(batch * cameras, bins, image_size)
    dense_depth[pixels // image_size, :, pixels % image_size] = depth
    dense_feat = feat.new_zeros(scatter_map.pixel_count, feat.shape[-1])
    dense_feat[pixels] = feat
    return dense_depth.view(scatter_map.depth_shape), dense_feat.view(*scatter_map.pixel_shape, -1)


def _validate_pixels(scatter_map: ScatterMap, pixels: Tensor, depth: Tensor, feat: Tensor) -> None:
    if pixels.ndim != 1 or pixels.dtype not in (torch.int32, torch.int64):
        raise InputError(
            "pixels must be a one-dimensional tensor of int32 or int64, not "
            f"{pixels.dtype} {tuple(pixels.shape)}."
        )
    if depth.shape != (len(pixels), scatter_map.bin_count) or feat.shape[:-1] != pixels.shape:
        raise InputError(
            f"depth has shape {tuple(depth.shape)} and feat {tuple(feat.shape)}. For these pixels and this "
            f"map, give ({len(pixels)}, {scatter_map.bin_count}) and ({len(pixels)}, channels)."
        )
    unique_pixels = pixels.cpu().unique()
    if len(unique_pixels) < len(pixels):
        raise InputError(
            f"pixels lists an index twice: only {len(unique_pixels)} of its {len(pixels)} entries are "
            "distinct. A pixel has one depth distribution, so list it once."
        )
    if len(unique_pixels) and (unique_pixels[0] < 0 or unique_pixels[-1] >= scatter_map.pixel_count):
        raise InputError(
            f"pixels ranges from {int(unique_pixels[0])} to {int(unique_pixels[-1])}, but the map "
            f"has {scatter_map.pixel_count}. Rebuild the map for this layer."
        )
