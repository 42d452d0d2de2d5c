"""Camera intrinsics and distortion models, with ROS's names and coefficient orders."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from delta_perception.errors import InputError

COEFFICIENT_COUNTS = {"plumb_bob": 5, "rational_polynomial": 8, "equidistant": 4}
MAX_IMAGE_SIDE = 16384
ASPECT_TOLERANCE = 0.01
UNDISTORTION_ITERATIONS = 3


def has_same_aspect_ratio(size: tuple[int, int], other_size: tuple[int, int]) -> bool:
    return abs(size[0] * other_size[1] / (size[1] * other_size[0]) - 1) <= ASPECT_TOLERANCE


@dataclass(frozen=True)
class Intrinsics:
    """Intrinsics for images of one size. Pixel centres are at integer coordinates.

    The caller prefixes errors with the camera's name.
    """

    width: int
    height: int
    fx: float
    fy: float
    cx: float
    cy: float
    model: str = "plumb_bob"
    distortion: tuple[float, ...] = ()

    def __post_init__(self) -> None:
        if self.model not in COEFFICIENT_COUNTS:
            raise InputError(
                f"the distortion model {self.model!r} is unknown. Use {', '.join(COEFFICIENT_COUNTS)}."
            )
        count = COEFFICIENT_COUNTS[self.model]
        if any(self.distortion[count:]):
            raise InputError(
                f"{self.model} has {count} distortion coefficients, but D holds {len(self.distortion)}. "
                "Check the distortion model."
            )
        object.__setattr__(self, "distortion", (*self.distortion, *[0.0] * count)[:count])
        if not np.isfinite([self.fx, self.fy, self.cx, self.cy, *self.distortion]).all():
            raise InputError(
                f"K or D holds a number that is not finite: fx={self.fx}, fy={self.fy}, cx={self.cx}, "
                f"cy={self.cy}, D={list(self.distortion)}. Calibrate the camera."
            )
        if self.fx <= 0 or self.fy <= 0:
            raise InputError(
                f"it is not calibrated (K has no focal length: fx={self.fx}, fy={self.fy}). "
                "Calibrate it, or give K in a rig file."
            )
        if not (0 < self.width <= MAX_IMAGE_SIDE and 0 < self.height <= MAX_IMAGE_SIDE):
            raise InputError(
                f"its calibrated size is {self.width}x{self.height}. Each side must be 1 to {MAX_IMAGE_SIDE}."
            )
        if not (-self.width < self.cx < 2 * self.width and -self.height < self.cy < 2 * self.height):
            raise InputError(
                f"K's principal point is far outside the image: cx={self.cx}, cy={self.cy} for "
                f"{self.width}x{self.height}. Check K, the width and the height."
            )

    @classmethod
    def from_matrix(cls, width: int, height: int, matrix: Any, model: str, distortion: Any) -> "Intrinsics":
        """Build intrinsics from `matrix`, which is K, either flat or 3 x 3."""
        (fx, _, cx), (_, fy, cy), last_row = np.asarray(matrix, float).reshape(3, 3).tolist()
        if last_row[0] or last_row[1]:
            raise InputError(f"K's last row must be 0, 0, 1, not {last_row}. Write K row by row.")
        return cls(
            int(width), int(height), fx, fy, cx, cy, model or "plumb_bob", tuple(map(float, distortion))
        )

    @property
    def matrix(self) -> np.ndarray:
        return np.array([[self.fx, 0, self.cx], [0, self.fy, self.cy], [0, 0, 1]])

    def match_image_size(self, width: int, height: int) -> "Intrinsics":
        """Return the intrinsics for an image resized from the calibrated size to `width` x `height`."""
        if (width, height) == (self.width, self.height):
            return self
        if not has_same_aspect_ratio((width, height), (self.width, self.height)):
            raise InputError(
                f"its images are {width}x{height}, but it was calibrated at {self.width}x{self.height}, "
                "a different aspect ratio. Calibrate it at this size, or set the binning and roi in its "
                "camera_info."
            )
        return self.scale_axes(width / self.width, height / self.height, width, height)

    def scale_axes(self, scale_x: float, scale_y: float, width: int, height: int) -> "Intrinsics":
        cx, cy = (self.cx + 0.5) * scale_x - 0.5, (self.cy + 0.5) * scale_y - 0.5
        return replace(
            self, width=width, height=height, fx=self.fx * scale_x, fy=self.fy * scale_y, cx=cx, cy=cy
        )

    def project_points(self, points: np.ndarray) -> np.ndarray:
        """Project optical-frame `points` `[..., 3]` to pixels `[..., 2]`; NaN outside the model's domain."""
        # Per component, since numpy is slow over a last axis of length 2.
        (x, y, z), max_angle = np.moveaxis(points, -1, 0), self._radius_table[0][-1]
        lateral_distance = np.maximum(np.sqrt(x * x + y * y), 1e-12)
        if self.model == "equidistant":
            angle = np.arctan2(lateral_distance, z)
            scale = self._compute_radius(np.where(angle <= max_angle, angle, np.nan)) / lateral_distance
            distorted_x, distorted_y = x * scale, y * scale
        else:
            z = np.where(lateral_distance <= z * np.tan(max_angle), z, np.nan)
            x, y = x / z, y / z
            scale, (offset_x, offset_y) = (
                self._compute_radial_scale(x * x + y * y),
                self._compute_tangential_offset(x, y),
            )
            distorted_x, distorted_y = x * scale + offset_x, y * scale + offset_y
        return np.stack([distorted_x * self.fx + self.cx, distorted_y * self.fy + self.cy], -1)

    def compute_rays(self, pixels: np.ndarray) -> np.ndarray:
        """Return unit rays `[..., 3]` for `pixels` `[..., 2]`; NaN outside the model's domain."""
        x, y = distorted_x, distorted_y = self._normalize_pixels(pixels)
        for _ in range(UNDISTORTION_ITERATIONS if self._has_tangential_distortion else 0):
            radius, angle = self._compute_radius_and_angle(x, y)
            scale = np.tan(angle) / radius
            offset_x, offset_y = self._compute_tangential_offset(x * scale, y * scale)
            x, y = distorted_x - offset_x, distorted_y - offset_y
        radius, angle = self._compute_radius_and_angle(x, y)
        return _compute_unit_rays(x, y, radius, np.where(radius <= self._radius_table[1][-1], angle, np.nan))

    def compute_approximate_rays(self, pixels: np.ndarray) -> np.ndarray:
        """Return unit rays `[..., 3]` for `pixels` `[..., 2]`, ignoring the small tangential distortion."""
        x, y = self._normalize_pixels(pixels)
        return _compute_unit_rays(x, y, *self._compute_radius_and_angle(x, y))

    def _normalize_pixels(self, pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return (pixels[..., 0] - self.cx) / self.fx, (pixels[..., 1] - self.cy) / self.fy

    def _compute_radius_and_angle(self, x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        radius, (angles, radii) = np.maximum(np.sqrt(x * x + y * y), 1e-12), self._radius_table
        return radius, np.interp(radius, radii, angles)

    def _compute_radius(self, angle: np.ndarray) -> np.ndarray:
        """Return the distorted radius, in focal lengths, of a ray at `angle` from the optical axis."""
        if self.model == "equidistant":
            return angle * _evaluate_polynomial(self.distortion, angle**2)
        radius = np.tan(angle)
        return radius * self._compute_radial_scale(radius**2)

    def _compute_radial_scale(self, squared_radius: np.ndarray) -> Any:
        k1, k2, _, _, k3, *denominator = self.distortion
        return _evaluate_polynomial((k1, k2, k3), squared_radius) / _evaluate_polynomial(
            denominator, squared_radius
        )

    @property
    def _has_tangential_distortion(self) -> bool:
        return self.model != "equidistant" and any(self.distortion[2:4])

    def _compute_tangential_offset(self, x: np.ndarray, y: np.ndarray) -> tuple[Any, Any]:
        if not self._has_tangential_distortion:
            return 0.0, 0.0
        (p1, p2), xx, xy, yy = self.distortion[2:4], x * x, x * y, y * y
        return 2 * p1 * xy + p2 * (3 * xx + yy), p1 * (xx + 3 * yy) + 2 * p2 * xy

    @cached_property
    def _radius_table(self) -> tuple[np.ndarray, np.ndarray]:
        """Angles and distorted radii over the range in which the distortion polynomial is monotonic."""
        angles = np.linspace(0, np.radians(120 if self.model == "equidistant" else 85), 2048)
        radii = self._compute_radius(angles)
        non_increasing = np.flatnonzero(np.diff(radii) <= 0)
        end = non_increasing[0] + 1 if len(non_increasing) else len(angles)
        return angles[:end], radii[:end]


def _evaluate_polynomial(coefficients: Sequence[float], value: np.ndarray) -> Any:
    """Return `1 + coefficients[0] * value + coefficients[1] * value**2 + ...`."""
    return np.polyval([*coefficients[::-1], 1], value) if any(coefficients) else 1.0


def _compute_unit_rays(x: np.ndarray, y: np.ndarray, radius: np.ndarray, angle: np.ndarray) -> np.ndarray:
    scale = np.sin(angle) / radius
    return np.stack([x * scale, y * scale, np.cos(angle)], -1)
