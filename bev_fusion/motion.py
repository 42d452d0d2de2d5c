"""Estimates the robot's motion between a camera's frame and the newest frame."""

import math
from typing import NamedTuple

import numpy as np

from bev_fusion.grid import Grid
from delta_perception.features import CameraFeatures


class EgoMotion(NamedTuple):
    error_cells: float  # the maximum displacement of a cell, if the motion is not compensated
    current_from_previous: np.ndarray | None = None  # 3 x 3, for x, y and 1; None without odometry


def estimate_motion(
    previous: CameraFeatures, current: CameraFeatures, grid: Grid, max_speed_m_s: float
) -> EgoMotion:
    """Return the motion from odometry, or without odometry a bound on the error from `max_speed_m_s`."""
    if previous.stamp_ns == current.stamp_ns:
        return EgoMotion(0.0)
    if previous.odometry and current.odometry and previous.odometry.frame == current.odometry.frame:
        current_from_previous = np.linalg.solve(
            current.odometry.fixed_from_ground, previous.odometry.fixed_from_ground
        )
        corners = np.array([(x, y, 1) for x in (grid.x_min, grid.x_max) for y in (grid.y_min, grid.y_max)])
        max_displacement_m = max(
            math.hypot(*displacement)
            for displacement in (corners @ current_from_previous.T - corners).tolist()
        )
        return EgoMotion(max_displacement_m / grid.cell_size, current_from_previous)
    # base_link and base_footprint move with a robot (REP 105); any other frame is assumed to be fixed.
    may_move = "base_" in current.camera.ground_frame or previous.odometry or current.odometry
    return EgoMotion(
        max_speed_m_s * abs(current.stamp_ns - previous.stamp_ns) / 1e9 / grid.cell_size if may_move else 0.0
    )
