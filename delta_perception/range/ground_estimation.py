"""Fits the ground plane in a depth image, and validates it against the calibration."""

import math
from typing import NamedTuple

import numpy as np

from delta_perception.range.depth_image import unproject_depth

SAMPLE_POINT_COUNT = 1200
MIN_POINT_COUNT = 20
PLANE_THICKNESS_M = 0.025
MAX_SLOPE = 0.7  # 35°: anything steeper is a wall
# Of the points at or below ground level. A stairwell in a corner of the image does not exceed it.
MAX_BELOW_GROUND_FRACTION = 0.35
MAX_LOW_INLIER_FRACTION = 0.15  # of the fitted plane's inliers
MIN_MEASURED_FRACTION = 0.05  # of the pixels whose rays intersect the ground
_RANDOM_TRIPLES = np.random.default_rng(0).random((4000, 3))


class Plane(NamedTuple):
    """A plane at the height `slope_x * x + slope_y * y + offset_m`, with x and y relative to the camera."""

    slope_x: float = 0.0
    slope_y: float = 0.0
    offset_m: float = 0.0

    @property
    def tilt_deg(self) -> float:
        return math.degrees(math.atan(math.hypot(self.slope_x, self.slope_y)))

    def compute_heights(self, points: np.ndarray) -> np.ndarray:
        return points[:, 0] * self.slope_x + points[:, 1] * self.slope_y + self.offset_m


class GroundEstimate(NamedTuple):
    floor: Plane = Plane()
    fault: str = ""  # a predicate for "Camera NAME ..."; if set, the camera must report no floor


def fit_plane(
    points: np.ndarray, inlier_threshold_m: float = PLANE_THICKNESS_M, hypothesis_count: int = 48
) -> tuple[Plane, np.ndarray] | None:
    """Return the near-horizontal plane with the most inliers (RANSAC) and those inliers, or None."""
    if len(points) < MIN_POINT_COUNT:
        return None
    first, second, third = points[(_RANDOM_TRIPLES[:hypothesis_count].T * len(points)).astype(int)]
    normals = np.cross(second - first, third - first)
    is_horizontal = np.hypot(normals[:, 0], normals[:, 1]) < MAX_SLOPE * abs(normals[:, 2])
    if not is_horizontal.any():
        return None
    normals = normals[is_horizontal] / normals[is_horizontal, 2:]
    is_inlier = (
        abs(normals @ points.T - (normals * first[is_horizontal]).sum(1)[:, None]) < inlier_threshold_m
    )
    inliers = points[is_inlier[np.count_nonzero(is_inlier, axis=1).argmax()]]
    if len(inliers) < MIN_POINT_COUNT:
        return None
    design_matrix = np.column_stack([inliers[:, :2], np.ones(len(inliers))])
    return Plane(*np.linalg.lstsq(design_matrix, inliers[:, 2], rcond=None)[0].tolist()), inliers


class GroundEstimator:
    """Estimates the ground from about SAMPLE_POINT_COUNT pixels.

    `rays` is `[row, column, 3]`, in metres per unit of depth.
    """

    def __init__(
        self, rays: np.ndarray, mount_height_m: float, tolerance_m: float, max_range_m: float
    ) -> None:
        self._stride = stride = max(1, round(math.sqrt(rays[..., 0].size / SAMPLE_POINT_COUNT)))
        self._rays = rays[stride // 2 :: stride, stride // 2 :: stride].reshape(-1, 3)
        self._mount_height_m, self._tolerance_m, self._max_range_m = mount_height_m, tolerance_m, max_range_m
        self._hits_ground = np.hypot(*self._rays.T[:2]) * mount_height_m < -self._rays[:, 2] * max_range_m

    def sample_points(self, depth: np.ndarray) -> tuple[np.ndarray, float]:
        """Return sampled points `[point, 3]`, and the fraction of ground pixels with valid depth.

        The points' origin is on the ground plane, directly below the camera.
        """
        stride = self._stride
        values = depth[stride // 2 :: stride, stride // 2 :: stride].ravel()
        offsets = unproject_depth(self._rays, values[:, None])
        is_measured = np.isfinite(offsets[:, 2])
        points = offsets[is_measured] + (0, 0, self._mount_height_m)
        return points, float(is_measured[self._hits_ground].mean()) if self._hits_ground.any() else 1.0

    def __call__(self, depth: np.ndarray) -> GroundEstimate:
        points, measured_fraction = self.sample_points(depth)
        if measured_fraction < MIN_MEASURED_FRACTION:
            return GroundEstimate(
                fault="has almost no valid depth where the ground should be. Check its depth stream."
            )
        low_points = points[points[:, 2] < self._tolerance_m]
        if not len(low_points) and self._hits_ground.any():
            return GroundEstimate(
                fault="measures nothing at ground level. Unless its view is blocked, check its height, its "
                "pitch and the depth's unit."
            )
        below_fraction = np.count_nonzero(low_points[:, 2] < -self._tolerance_m) / max(len(low_points), 1)
        floor, inliers = fit_plane(
            low_points[np.hypot(low_points[:, 0], low_points[:, 1]) < self._max_range_m]
        ) or (Plane(), low_points[:0])
        low_inlier_count = np.count_nonzero(floor.compute_heights(inliers) < -self._tolerance_m)
        if low_inlier_count > MAX_LOW_INLIER_FRACTION * len(inliers):
            cause = (
                f"measures a floor that is {self._mount_height_m - floor.offset_m:.2f} m below it and "
                f"tilted by {floor.tilt_deg:.1f}°, where its calibration says {self._mount_height_m:.2f} m "
                "and level"
            )
        elif below_fraction > MAX_BELOW_GROUND_FRACTION:
            cause = f"measures {below_fraction:.0%} of the ground below the ground plane"
        else:
            return GroundEstimate(floor)
        return GroundEstimate(
            floor,
            f"{cause}. Unless it faces a drop-off, correct its height, its pitch or the depth's unit; "
            "`delta-perception doctor` measures them.",
        )
