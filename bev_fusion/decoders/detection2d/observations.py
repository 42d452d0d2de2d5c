"""Single-camera object observations, in the ground frame."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from delta_perception.cameras import RectifiedCamera
from delta_perception.features import OBJECT_CHANNELS


@dataclass(frozen=True, eq=False)
class Observations:
    """Arrays with one entry per observation, sorted by camera."""

    camera_index: np.ndarray
    class_id: np.ndarray
    score: np.ndarray
    position: np.ndarray  # [observation, 2]
    direction: np.ndarray  # [observation, 2]: the unit vector away from its camera
    distance: np.ndarray
    range_sigma: np.ndarray
    lateral_sigma: np.ndarray
    size: np.ndarray  # [observation, 3]: length, width, height
    yaw: np.ndarray

    @classmethod
    def from_context(
        cls, context: np.ndarray, camera_index: np.ndarray, cameras: Sequence[RectifiedCamera]
    ) -> "Observations":
        """Parse the object layers' rows in `context`. `camera_index` is each row's index into `cameras`."""
        scores, channels = np.split(context.astype(float), [-len(OBJECT_CHANNELS)], axis=1)
        bearing, distance, range_sigma, lateral_sigma, *size, yaw = channels.T
        heading = np.array([camera.heading_rad for camera in cameras])[camera_index]
        direction = np.stack([np.cos(heading + bearing), np.sin(heading + bearing)], -1)
        position = (
            np.array([camera.position[:2] for camera in cameras])[camera_index]
            + direction * distance[:, None]
        )
        return cls(
            camera_index,
            scores.argmax(1),
            scores.max(1),
            position,
            direction,
            distance,
            range_sigma,
            lateral_sigma,
            np.stack(size, -1),
            heading + yaw,
        )

    def __len__(self) -> int:
        return len(self.camera_index)

    def compute_offsets(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the radial (outward) and lateral (left) offsets in metres, `[point, observation]`."""
        x, y = points[:, :1] - self.position[:, 0], points[:, 1:] - self.position[:, 1]
        cos, sin = self.direction.T
        return x * cos + y * sin, y * cos - x * sin

    def compute_squared_mahalanobis(self, points: np.ndarray, class_ids: np.ndarray) -> np.ndarray:
        """Return the squared Mahalanobis distance, `[point, observation]`; infinite across classes."""
        radial, lateral = self.compute_offsets(points)
        squared_distances = (radial / self.range_sigma) ** 2 + (lateral / self.lateral_sigma) ** 2
        return np.where(class_ids[:, None] == self.class_id, squared_distances, np.inf)

    def fuse_positions(self, weights: np.ndarray) -> np.ndarray:
        """Return the weighted least-squares position, `[object, 2]`, for `weights[object, observation]`."""
        radial_projector = self.direction[:, :, None] * self.direction[:, None]
        precision = (
            radial_projector / self.range_sigma[:, None, None] ** 2
            + (np.eye(2) - radial_projector) / self.lateral_sigma[:, None, None] ** 2
        )
        total_precision = (weights @ precision.reshape(-1, 4)).reshape(-1, 2, 2)
        information = weights @ (precision @ self.position[..., None])[..., 0]
        return np.linalg.solve(total_precision, information[..., None])[..., 0]
