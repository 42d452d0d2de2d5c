"""Reads `sensor_msgs/CameraInfo`, from rclpy or from a bag."""

from dataclasses import replace
from typing import Any

import numpy as np

from delta_perception.cameras.intrinsics import Intrinsics


def parse_intrinsics(info: Any, rectified: bool = False) -> Intrinsics:
    """Return the intrinsics of the published images, that is, after the region of interest and binning."""
    if rectified and _get_array_field(info, "p")[0]:
        intrinsics = Intrinsics.from_matrix(
            info.width, info.height, _get_array_field(info, "p").reshape(3, 4)[:, :3], "", ()
        )
    else:
        distortion = () if rectified else _get_array_field(info, "d")
        model = "" if rectified else info.distortion_model
        intrinsics = Intrinsics.from_matrix(
            info.width, info.height, _get_array_field(info, "k"), model, distortion
        )
    roi = info.roi
    if roi.width and roi.height:
        intrinsics = replace(
            intrinsics,
            width=roi.width,
            height=roi.height,
            cx=intrinsics.cx - roi.x_offset,
            cy=intrinsics.cy - roi.y_offset,
        )
    binning_x, binning_y = max(info.binning_x, 1), max(info.binning_y, 1)
    if binning_x * binning_y > 1:
        intrinsics = intrinsics.scale_axes(
            1 / binning_x, 1 / binning_y, intrinsics.width // binning_x, intrinsics.height // binning_y
        )
    return intrinsics


def parse_camera_from_rectified(info: Any) -> np.ndarray:
    return invert_rectification(_get_array_field(info, "r"))


def invert_rectification(rectification: np.ndarray) -> np.ndarray:
    """Return `camera_from_rectified`, 4 x 4: the inverse of the stereo rectification's rotation R."""
    pose, rectified_from_camera = np.eye(4), rectification.reshape(3, 3)
    if rectified_from_camera.any():
        pose[:3, :3] = rectified_from_camera.T
    return pose


def compute_calibration_key(info: Any) -> tuple[object, ...]:
    """Return a key that is equal for two messages with the same calibration."""
    roi = info.roi
    sizes = info.width, info.height, info.binning_x, info.binning_y
    region = roi.x_offset, roi.y_offset, roi.width, roi.height
    array_bytes = (_get_array_field(info, name).tobytes() for name in "kdrp")
    return info.header.frame_id, info.distortion_model, sizes, region, *array_bytes


def _get_array_field(info: Any, name: str) -> np.ndarray:
    # ROS 1 spells these fields in capitals.
    return np.asarray(getattr(info, name if hasattr(info, name) else name.upper()), float)
