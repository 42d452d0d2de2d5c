"""A robot's pose at the time of a frame."""

import math
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Odometry:
    """The ground frame's pose in the fixed frame `frame`. The ground is level, so it has only a yaw."""

    frame: str
    x: float
    y: float
    z: float
    yaw: float

    @classmethod
    def from_pose(cls, frame: str, fixed_from_ground: np.ndarray) -> "Odometry":
        x, y, z = fixed_from_ground[:3, 3].tolist()
        return cls(frame, x, y, z, math.atan2(fixed_from_ground[1, 0], fixed_from_ground[0, 0]))

    @property
    def fixed_from_ground(self) -> np.ndarray:
        """The planar pose as a 3 x 3 matrix, for homogeneous points (x, y, 1)."""
        cos, sin = math.cos(self.yaw), math.sin(self.yaw)
        return np.array([[cos, -sin, self.x], [sin, cos, self.y], [0, 0, 1]])
