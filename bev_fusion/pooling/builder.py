"""Builds a scatter map from camera geometry, on the device that holds the geometry."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from bev_fusion.pooling.points import (
    BEV_AXES,
    DEPTH_AXES,
    ScatterPoints,
    compute_intervals,
    compute_pixel_indices,
    validate_shape,
)
from bev_fusion.pooling.scatter_map import ScatterMap
from delta_perception.errors import InputError

# `truncate` rounds toward zero as BEVDet does, so each axis's first cell also covers the cell below it.
Rounding = Literal["floor", "truncate"]


@dataclass(frozen=True)
class VoxelGrid:
    """Cells in the ground frame. Each field is (x, y, z); `corner_m` is the outer corner of cell 0."""

    corner_m: tuple[float, float, float]
    cell_size_m: tuple[float, float, float]
    cell_counts: tuple[int, int, int]

    def __post_init__(self) -> None:
        validate_shape(self.cell_counts, "grid", ("x", "y", "z"))
        if len(self.corner_m) != 3 or not all(map(math.isfinite, self.corner_m)):
            raise InputError(f"The grid's corner_m is {self.corner_m}. Give three finite numbers.")
        if len(self.cell_size_m) != 3 or not all(0 < cell_size < math.inf for cell_size in self.cell_size_m):
            raise InputError(f"The grid's cell size is {self.cell_size_m}. Give three positive numbers.")


def map_from_points(points: Tensor, grid: VoxelGrid, rounding: Rounding = "floor") -> ScatterMap:
    """Build a map from `points`, [batch, camera, bin, row, column, xyz] in the ground frame.

    A point with a NaN coordinate is excluded.
    """
    if points.ndim != 6 or points.shape[-1] != 3:
        raise InputError(
            f"The points have shape {tuple(points.shape)}. Give [batch, camera, bin, row, column, 3]."
        )
    return _to_scatter_map(
        _build_sorted_points(points.unbind(-1), points.shape[:-1], points.device, grid, rounding)
    )


def map_from_rays(
    rays: Tensor, ground_from_camera: Tensor, depths: Tensor, grid: VoxelGrid, rounding: Rounding = "floor"
) -> ScatterMap:
    """Build a map in which bin `d` of a pixel is at `depths[d] * ray` in the frame of its camera.

    rays: [batch, camera, row, column, xyz]; with z = 1 a depth is along the optical axis, with length 1
        it is a range. A pixel with a NaN ray is excluded.
    ground_from_camera: [batch, camera, 4, 4].
    depths: [bin], or [batch, camera, bin] where the cameras differ.
    """
    return _to_scatter_map(build_points_from_rays(rays, ground_from_camera, depths, grid, rounding))


def build_points_from_rays(
    rays: Tensor, ground_from_camera: Tensor, depths: Tensor, grid: VoxelGrid, rounding: Rounding = "floor"
) -> ScatterPoints:
    """Return the arrays of `map_from_rays` for a single use, skipping validation and planning.

    Those two steps take most of the time of building a map.
    """
    camera_shape = rays.shape[:2]
    if (
        rays.ndim != 5
        or rays.shape[-1] != 3
        or ground_from_camera.shape != (*camera_shape, 4, 4)
        or depths.ndim == 0
        or depths.shape[:-1] not in ((), camera_shape)
    ):
        raise InputError(
            f"Rays {tuple(rays.shape)}, poses {tuple(ground_from_camera.shape)} and depths "
            f"{tuple(depths.shape)} are incompatible. Give [batch, camera, row, column, 3], "
            "[batch, camera, 4, 4] and [bin] or [batch, camera, bin]."
        )
    rays = rays.to(torch.promote_types(rays.dtype, torch.float32))
    poses = ground_from_camera.to(rays)[:, :, None, None, None]
    bin_depths = depths.to(rays)[..., None, None]
    # Not a matrix product, which autocast or TF32 would round by centimetres.
    coordinates = (
        poses[..., axis, 3] + bin_depths * (poses[..., axis, :3] * rays[:, :, None]).sum(-1)
        for axis in range(3)
    )
    depth_shape = (*camera_shape, depths.shape[-1], *rays.shape[2:4])
    return _build_sorted_points(coordinates, depth_shape, rays.device, grid, rounding)


def _to_scatter_map(points: ScatterPoints) -> ScatterMap:
    return ScatterMap(*points.arrays, depth_shape=points.depth_shape, bev_shape=points.bev_shape)


def _build_sorted_points(
    coordinates: Iterable[Tensor],
    depth_shape: tuple[int, ...],
    device: torch.device,
    grid: VoxelGrid,
    rounding: Rounding,
) -> ScatterPoints:
    """Return the points inside `grid`, sorted by cell.

    `coordinates` yields x, y and z in sequence, so that only one of them is in memory at a time.
    """
    if rounding not in ("floor", "truncate"):
        raise InputError(f"Unknown rounding {rounding!r}. Use floor or truncate.")
    batch_size = validate_shape(depth_shape, "depth", DEPTH_AXES)[0]
    bev_shape = validate_shape((batch_size, *reversed(grid.cell_counts)), "grid", BEV_AXES)

    first_cells = torch.arange(batch_size, dtype=torch.int32, device=device) * math.prod(grid.cell_counts)
    cells = first_cells.view(-1, 1, 1, 1, 1).expand(depth_shape).contiguous()
    in_grid = torch.ones(depth_shape, dtype=torch.bool, device=device)
    stride = 1
    for coordinate_m, corner, cell_size, cell_count in zip(
        coordinates, grid.corner_m, grid.cell_size_m, grid.cell_counts, strict=True
    ):
        index = coordinate_m.detach().to(torch.promote_types(coordinate_m.dtype, torch.float32)) - corner
        # A GPU divides by a Python number through its reciprocal, which moves points on a cell's edge.
        index /= index.new_full((1,), cell_size)
        index = index.floor_() if rounding == "floor" else index.trunc_()
        in_grid &= (index >= 0) & (index < cell_count)
        cells.add_(index.masked_fill_(~in_grid, 0).int(), alpha=stride)
        stride *= cell_count

    in_grid_indices = in_grid.flatten().nonzero().squeeze(1)
    ranks_bev, order = cells.flatten()[in_grid_indices].sort(stable=True)
    ranks_depth = in_grid_indices.int()[order]
    arrays = (
        ranks_depth,
        compute_pixel_indices(ranks_depth, depth_shape),
        ranks_bev,
        *compute_intervals(ranks_bev),
    )
    return ScatterPoints(arrays, depth_shape, bev_shape)
