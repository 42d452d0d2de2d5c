"""Refines the ranges of detected objects with a depth image."""

import numpy as np

from delta_perception.cameras import Camera, DepthImage, RectifiedCamera
from delta_perception.features import OBJECT_CHANNELS, SparseLayer
from delta_perception.models.detection2d.lifting import CONTACT_INSET_M, FOOTPRINT_SIGMA_RATIO
from delta_perception.models.detection2d.object_layers import build_object_layers
from delta_perception.range.depth_image import compute_valid_mask

# An object's sample positions, as fractions of its width (from its centre) and of its height.
LATERAL_FRACTIONS, HEIGHT_FRACTIONS = (
    fractions.ravel() for fractions in np.meshgrid(np.linspace(-0.3, 0.3, 9), np.linspace(0.25, 0.85, 13))
)
SURFACE_THICKNESS_M = 0.2
SLANT_FRACTION = 0.2  # of its length: a long object's side seldom faces the camera
DEPTH_SIGMA_FRACTION = 0.02
PRIOR_LOG_SIGMA, PRIOR_LOG_GATE = 0.2, 0.6  # of the logarithm of the range
MIN_SAMPLES, MIN_SAMPLE_FRACTION = 3, 0.2


def refine_object_ranges(
    objects: SparseLayer,
    rectified_camera: RectifiedCamera,
    camera: Camera,
    depth: DepthImage,
    min_height_m: float,
) -> SparseLayer:
    """Return `objects` with each range replaced by the range measured in `depth`.

    An object's pixels also include foreground and background. Its surface is the large cluster of ranges near
    the prior range from its box. Without such a cluster, the prior is kept.
    """
    if not len(objects.pixels):
        return objects
    context: np.ndarray = objects.context.numpy().copy()
    channels = context[:, -len(OBJECT_CHANNELS) :].T[..., None]
    bearing, distance, sigma, _, length, width, height, yaw = channels
    is_end_on = abs(np.cos(yaw - bearing)) > 0.5
    extent = np.where(is_end_on, np.asarray(length), np.asarray(width))
    centre_offset = np.maximum(extent / 2 - CONTACT_INSET_M, 0.05)
    prior_range = np.maximum(distance - centre_offset, 0.1)
    lateral_offset, heading = (
        LATERAL_FRACTIONS * np.where(is_end_on, width, length),
        rectified_camera.heading_rad + bearing,
    )
    cos, sin = np.cos(heading), np.sin(heading)
    offsets = np.stack(
        [
            prior_range * cos - lateral_offset * sin,
            prior_range * sin + lateral_offset * cos,
            HEIGHT_FRACTIONS * height - rectified_camera.mount_height_m,
        ],
        -1,
    )

    depth_ratio = _compute_depth_ratios(offsets, camera, depth)
    depth_ratio[rectified_camera.mount_height_m + depth_ratio * offsets[..., 2] < min_height_m] = np.nan
    ranges = (prior_range * depth_ratio).astype(np.float32)
    thickness = np.maximum(SURFACE_THICKNESS_M, SLANT_FRACTION * length) + DEPTH_SIGMA_FRACTION * prior_range
    is_same_surface = abs(ranges[:, :, None] - ranges[:, None]) < thickness[..., None]
    log_error = np.nan_to_num(abs(np.log(depth_ratio)), nan=np.inf)
    support = (
        is_same_surface.sum(2)
        * np.exp(-((log_error / PRIOR_LOG_SIGMA) ** 2) / 2)
        * (log_error < PRIOR_LOG_GATE)
    )
    is_inlier = is_same_surface[np.arange(len(context)), support.argmax(1)]
    inlier_counts = is_inlier.sum(1)
    min_counts = np.maximum(MIN_SAMPLES, MIN_SAMPLE_FRACTION * np.isfinite(ranges).sum(1))
    is_refined = (support.max(1) > 0) & (inlier_counts >= min_counts)
    distance[is_refined] = (
        np.where(is_inlier, ranges, 0).sum(1, keepdims=True)[is_refined] / inlier_counts[is_refined, None]
        + centre_offset[is_refined]
    )
    sigma[is_refined] = np.hypot(FOOTPRINT_SIGMA_RATIO * length, DEPTH_SIGMA_FRACTION * distance)[is_refined]
    return build_object_layers([objects.frustum], np.zeros(len(context), int), context)[0]


def _compute_depth_ratios(offsets: np.ndarray, camera: Camera, depth: DepthImage) -> np.ndarray:
    """Return measured depth divided by predicted depth, or NaN, for camera-relative `offsets` `[..., 3]`."""
    optical_points, intrinsics = offsets @ np.array(camera.ground_from_camera)[:3, :3], camera.intrinsics
    image_fractions = (intrinsics.project_points(optical_points) + 0.5) / (
        intrinsics.width,
        intrinsics.height,
    )
    is_valid = ((image_fractions >= 0) & (image_fractions < 1)).all(-1) & (optical_points[..., 2] > 0)
    image_fractions[~is_valid] = 0

    def sample_image(image: np.ndarray) -> np.ndarray:
        return image[
            (image_fractions[..., 1] * len(image)).astype(int),
            (image_fractions[..., 0] * image.shape[1]).astype(int),
        ]

    depth_m = sample_image(depth.values) * depth.metres_per_unit
    is_valid &= compute_valid_mask(depth_m)
    if camera.mask:
        is_valid &= ~sample_image(camera.mask.is_masked)
    return np.where(is_valid, depth_m, np.nan) / optical_points[..., 2]
