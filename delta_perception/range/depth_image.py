"""Unprojection of depth images: each pixel's ray, and the 3D point at its depth."""

import numpy as np

from delta_perception.cameras import Camera, Intrinsics

MIN_AXIS_COSINE = 0.05  # axial depth is ill-conditioned for a ray nearly perpendicular to the axis


def scale_intrinsics(intrinsics: Intrinsics, width: int, height: int) -> Intrinsics:
    """Return the intrinsics of a `width` x `height` image with the same field of view."""
    return intrinsics.scale_axes(width / intrinsics.width, height / intrinsics.height, width, height)


def compute_optical_rays(
    intrinsics: Intrinsics, *, min_axis_cosine: float = MIN_AXIS_COSINE, approximate: bool = False
) -> np.ndarray:
    """Return each pixel's ray in the optical frame, `[row, column, 3]`, scaled to z = 1.

    A ray is NaN unless the cosine of its angle to the optical axis exceeds `min_axis_cosine`.
    `approximate` selects `Intrinsics.compute_approximate_rays`, which ignores tangential distortion.
    """
    pixels = np.stack(np.meshgrid(np.arange(intrinsics.width), np.arange(intrinsics.height)), -1)
    directions = (
        intrinsics.compute_approximate_rays(pixels) if approximate else intrinsics.compute_rays(pixels)
    )
    axis_cosines = directions[..., 2:]
    return directions / np.where(axis_cosines > min_axis_cosine, axis_cosines, np.nan)


def compute_depth_rays(camera: Camera, width: int, height: int) -> np.ndarray:
    """Return ground-frame rays `[row, column, 3]` per metre of depth.

    A ray is NaN if its pixel is masked or outside the distortion model's domain.
    """
    rays = compute_optical_rays(scale_intrinsics(camera.intrinsics, width, height))
    if camera.mask:
        rays[camera.mask.resize_mask(width, height)] = np.nan
    return rays @ np.array(camera.ground_from_camera)[:3, :3].T


def compute_valid_mask(depth: np.ndarray) -> np.ndarray:
    """Return True where `depth` is a measurement, that is, positive and finite."""
    return (depth > 0) & np.isfinite(depth)


def unproject_depth(rays: np.ndarray, depth: np.ndarray) -> np.ndarray:
    """Return each pixel's 3D offset from the camera, in the frame of `rays`; NaN where `depth` is invalid.

    `rays` is per unit of `depth`, and the two are broadcast: `[..., 3]` with `[..., 1]`, or `[3, pixel]`
    with `[pixel]`.
    """
    return rays * np.where(compute_valid_mask(depth), depth, np.nan)
