"""Calibrated cameras, before and after rectification. Optical axes: x right, y down, z forward."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from delta_perception.cameras.body_mask import BodyMask
from delta_perception.cameras.intrinsics import Intrinsics, has_same_aspect_ratio
from delta_perception.errors import InputError

MIN_MOUNT_HEIGHT_M = 0.05

Pose = tuple[tuple[float, ...], ...]  # 4 x 4; tuples, so that cameras compare and hash by value


def to_pose(matrix: np.ndarray) -> Pose:
    return tuple(map(tuple, np.asarray(matrix, float).reshape(4, 4).tolist()))


@dataclass(frozen=True)
class Camera:
    """A physical camera. The ground plane is at z = `ground_z` in `ground_frame`."""

    name: str
    intrinsics: Intrinsics
    ground_from_camera: Pose
    ground_frame: str = "world"
    ground_z: float = 0.0
    mask: BodyMask | None = None

    def __post_init__(self) -> None:
        height = self.ground_from_camera[2][3] - self.ground_z
        if not height >= MIN_MOUNT_HEIGHT_M:
            raise InputError(
                f"Camera {self.name} is at a height of {height:.2f} m over the ground of the frame "
                f"{self.ground_frame!r}, so it cannot see the ground. Check that its pose transforms "
                "from the camera to that frame, or set frame or ground_height_m."
            )

    def match_image_size(self, width: int, height: int) -> "Camera":
        """Return this camera for `width` x `height` images. The caller prefixes errors with the camera."""
        intrinsics = self.intrinsics.match_image_size(width, height)
        rows, columns = self.mask.is_masked.shape if self.mask else (height, width)
        if not has_same_aspect_ratio((columns, rows), (width, height)):
            raise InputError(
                f"its mask is {columns}x{rows} and its images are {width}x{height}, a different aspect "
                "ratio. Paint the mask over one of its images."
            )
        return self if intrinsics is self.intrinsics else replace(self, intrinsics=intrinsics)


@dataclass(frozen=True)
class RectifiedCamera:
    """A pinhole camera with no distortion and no roll. Pixel centres are at integer coordinates."""

    name: str
    width: int
    height: int
    fx: float
    fy: float
    cx: float
    cy: float
    ground_from_camera: Pose
    ground_frame: str
    ground_z: float

    @cached_property
    def rotation(self) -> np.ndarray:
        return np.array(self.ground_from_camera)[:3, :3]

    @cached_property
    def position(self) -> np.ndarray:
        return np.array(self.ground_from_camera)[:3, 3]

    @cached_property
    def heading_rad(self) -> float:
        """The yaw from the ground frame's x axis. Uses the optical x axis, so it is defined at 90° pitch."""
        return float(np.arctan2(self.rotation[0, 0], -self.rotation[1, 0]))

    @cached_property
    def pitch_rad(self) -> float:
        """The angle of the optical axis below the horizontal."""
        return float(np.arctan2(-self.rotation[2, 2], -self.rotation[2, 1]))

    @property
    def mount_height_m(self) -> float:
        return self.ground_from_camera[2][3] - self.ground_z

    def compute_ground_outline(self, max_range_m: float) -> np.ndarray:
        """Return x and y, `[point, 2]`, of the image border on the ground, clamped to `max_range_m`."""
        ramp, ones = np.linspace(0, 1, 33), np.ones(33)
        border_fractions = np.concatenate(
            [[ramp, 0 * ones], [ramp, ones], [0 * ones, ramp], [ones, ramp]], 1
        ).T
        rays = self.compute_rays(border_fractions * (self.width, self.height) - 0.5)
        x, y, down = rays[:, :1], rays[:, 1:2], -rays[:, 2:]
        horizontal_length = np.hypot(x, y).clip(1e-9)
        ranges = (self.mount_height_m * horizontal_length / down.clip(1e-9)).clip(max=max_range_m)
        return self.position[:2] + rays[:, :2] / horizontal_length * ranges

    def project_points(self, points: np.ndarray) -> np.ndarray:
        """Project ground-frame points `[..., 3]` to pixels `[..., 2]`; NaN behind the camera."""
        optical_points = (points - self.position) @ self.rotation
        depth = np.where(optical_points[..., 2:] > 1e-6, optical_points[..., 2:], np.nan)
        return optical_points[..., :2] / depth * (self.fx, self.fy) + (self.cx, self.cy)

    def compute_rays(self, pixels: np.ndarray) -> np.ndarray:
        """Return ground-frame rays `[..., 3]` for `pixels` `[..., 2]`, with an optical z of 1."""
        normalized = (pixels - (self.cx, self.cy)) / (self.fx, self.fy)
        return normalized @ self.rotation[:, :2].T + self.rotation[:, 2]
