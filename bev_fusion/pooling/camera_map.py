"""Builds a scatter map from calibrated pinhole or fisheye cameras."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal

import numpy as np
import torch
from torch import Tensor

from bev_fusion.pooling.builder import Rounding, VoxelGrid, map_from_rays
from bev_fusion.pooling.points import DEPTH_AXES, validate_shape
from bev_fusion.pooling.scatter_map import ScatterMap
from delta_perception.errors import InputError

if TYPE_CHECKING:
    from delta_perception.cameras import Camera, Intrinsics

MAX_REFINEMENTS = 10
CONVERGENCE_TOLERANCE_PIXELS, MAX_REPROJECTION_ERROR_PIXELS = 0.01, 0.5


def map_from_cameras(
    cameras: Sequence["Camera"],
    layer_size: tuple[int, int],
    depths: Tensor,
    grid: VoxelGrid,
    rounding: Rounding = "floor",
    *,
    depth_along: Literal["axis", "ray"] = "axis",
) -> ScatterMap:
    """Build a map with a batch size of one, on the device of `depths`.

    Pixels at which the distortion model cannot be inverted are excluded.
    layer_size: the rows and columns of a feature map that covers each full, distorted image.
    depths: [bin], in metres. With `depth_along="axis"`, pixels whose rays have z <= 0 are excluded.
    """
    if depth_along not in ("axis", "ray"):
        raise InputError(f"Unknown depth_along {depth_along!r}. Use axis or ray.")
    validate_shape((1, len(cameras), depths.numel(), *layer_size), "depth", DEPTH_AXES)
    rays = np.stack([_compute_unit_rays(camera.intrinsics, *layer_size) for camera in cameras])
    if depth_along == "axis":
        rays /= np.where(rays[..., 2:] > 0, rays[..., 2:], np.nan)
    poses = torch.tensor([[camera.ground_from_camera for camera in cameras]], dtype=torch.float64)
    dtype = torch.promote_types(depths.dtype, torch.float32)
    return map_from_rays(torch.from_numpy(rays)[None].to(depths.device, dtype), poses, depths, grid, rounding)


def _compute_unit_rays(intrinsics: "Intrinsics", rows: int, columns: int) -> np.ndarray:
    """Return the unit ray through the centre of each feature-map pixel, as [row, column, xyz]."""
    pixel_x = (np.arange(columns) + 0.5) * intrinsics.width / columns - 0.5
    pixel_y = (np.arange(rows) + 0.5) * intrinsics.height / rows - 0.5
    pixels = corrected_pixels = np.stack(np.meshgrid(pixel_x, pixel_y), -1)
    # Fixed-point iteration on the residual corrects the tangential terms, which the approximation ignores.
    for _ in range(MAX_REFINEMENTS):
        rays = intrinsics.compute_approximate_rays(corrected_pixels)
        residuals = intrinsics.project_points(rays) - pixels
        if not (abs(residuals) > CONVERGENCE_TOLERANCE_PIXELS).any():
            break
        corrected_pixels = corrected_pixels - np.nan_to_num(residuals)
    return np.where((abs(residuals) < MAX_REPROJECTION_ERROR_PIXELS).all(-1, keepdims=True), rays, np.nan)
