"""Rectifies a camera's image to that of a pinhole camera with no roll, at the network's input size."""

import math

import numpy as np
import torch
from torch import Tensor

from delta_perception.cameras.camera import Camera, RectifiedCamera, to_pose
from delta_perception.cameras.frames import Frame
from delta_perception.cameras.resampling import CpuResampler, GpuResampler

MAX_HALF_FOV_TANGENT = math.tan(math.radians(62))  # a pinhole image is too stretched beyond this
MAX_PITCH_SINE_FOR_ROLL = math.sin(math.radians(80))  # roll is undefined when looking straight down
MAX_FOCAL_RATIO = 1.25


def get_upright_size(camera: Camera) -> tuple[int, int]:
    """Return the image's height and width, swapped for a camera that is mounted sideways."""
    intrinsics, x_axis = camera.intrinsics, _compute_camera_from_rectified(camera)[:, 0]
    return (
        (intrinsics.height, intrinsics.width)
        if abs(x_axis[0]) >= abs(x_axis[1])
        else (intrinsics.width, intrinsics.height)
    )


def rectify_camera(camera: Camera, height: int, width: int) -> RectifiedCamera:
    """Return the rectified camera whose field of view extends to the midpoint of each image edge."""
    intrinsics, camera_from_rectified = camera.intrinsics, _compute_camera_from_rectified(camera)
    edge_midpoints = (
        np.array([[0, 0.5], [1, 0.5], [0.5, 0], [0.5, 1]]) * (intrinsics.width, intrinsics.height) - 0.5
    )
    rays = intrinsics.compute_approximate_rays(edge_midpoints) @ camera_from_rectified
    normalized = (rays[:, :2] / np.maximum(rays[:, 2:], 1e-3)).clip(
        -MAX_HALF_FOV_TANGENT, MAX_HALF_FOV_TANGENT
    )
    size = np.array([width, height])
    focal = size / np.maximum(np.ptp(normalized, axis=0), 1e-3)
    focal = np.minimum(focal, MAX_FOCAL_RATIO * focal.min())
    centre = (size - 1) / 2 - focal * (normalized.min(0) + normalized.max(0)) / 2
    pose = np.array(camera.ground_from_camera)
    pose[:3, :3] = pose[:3, :3] @ camera_from_rectified
    (fx, fy), (cx, cy) = focal.tolist(), centre.tolist()
    return RectifiedCamera(
        camera.name, width, height, fx, fy, cx, cy, to_pose(pose), camera.ground_frame, camera.ground_z
    )


def _compute_camera_from_rectified(camera: Camera) -> np.ndarray:
    up, forward = np.array(camera.ground_from_camera[2][:3]), np.array([0.0, 0.0, 1.0])
    right = np.cross(forward, up) if abs(up[2]) < MAX_PITCH_SINE_FOR_ROLL else np.eye(3)[0] - up[0] * up
    right /= np.linalg.norm(right)
    down = np.cross(forward, right)
    down /= np.linalg.norm(down)
    return np.stack([right, down, np.cross(right, down)], 1)


class Rectifier:
    """Rectifies one camera's frames on the device. Unchanged input pixels give unchanged output pixels."""

    def __init__(self, camera: Camera, height: int, width: int, device: torch.device) -> None:
        self.camera = rectify_camera(camera, height, width)
        intrinsics, rectified = camera.intrinsics, self.camera
        size = intrinsics.width, intrinsics.height
        pixels = np.stack(np.meshgrid(np.arange(width), np.arange(height)), -1)
        source_map = intrinsics.project_points(
            rectified.compute_rays(pixels) @ np.array(camera.ground_from_camera)[:3, :3]
        )
        valid_mask = np.asarray(((source_map >= -0.5) & (source_map <= np.subtract(size, 0.5))).all(-1))
        if camera.mask:
            column, row = source_map[valid_mask].round().clip(0, np.subtract(size, 1)).astype(int).T
            valid_mask[valid_mask.copy()] = ~camera.mask.resize_mask(*size)[row, column]
        source_map[~valid_mask] = np.nan
        self.valid_mask = torch.from_numpy(valid_mask).to(device)  # bool [row, column]
        downscale_factor = math.sqrt(intrinsics.fx * intrinsics.fy / (rectified.fx * rectified.fy))
        self._resampler = (
            GpuResampler(source_map, downscale_factor, device)
            if device.type == "cuda"
            else CpuResampler(source_map, size, downscale_factor)
        )

    def __call__(self, frame: Frame, gain: float, out: Tensor) -> None:
        """Write the rectified `frame`, scaled by `gain`, into `out`: uint8 RGB `[row, column, 3]`."""
        self._resampler(frame, gain, out)
