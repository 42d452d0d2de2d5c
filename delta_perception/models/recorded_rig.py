"""The cameras that a model was created for, and validation of a camera against them."""

import math
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from delta_perception.cameras import Camera, Intrinsics
from delta_perception.cameras.camera import to_pose
from delta_perception.errors import InputError

CAMERA_FIELDS = ("name", "ground_from_camera", "ground_frame", "ground_z")


@dataclass(frozen=True)
class RigTolerance:
    """The maximum differences between matching cameras. A recalibration stays within the defaults."""

    shift_m: float = 0.3  # along the ground
    height_m: float = 0.15
    turn_deg: float = 5.0
    field_of_view_deg: float = 5.0


@dataclass(frozen=True)
class RecordedRig:
    cameras: tuple[Camera, ...]
    tolerance: RigTolerance = RigTolerance()

    def to_dict(self) -> dict[str, Any]:
        """Return the rig in the JSON form that a model file stores."""
        cameras = [
            {name: getattr(camera, name) for name in CAMERA_FIELDS} | {"lens": asdict(camera.intrinsics)}
            for camera in self.cameras
        ]
        return {"cameras": cameras, "tolerance": asdict(self.tolerance)}

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> "RecordedRig":
        cameras = tuple(
            Camera(
                stored["name"],
                Intrinsics(**stored["lens"]),
                to_pose(stored["ground_from_camera"]),
                stored["ground_frame"],
                stored["ground_z"],
            )
            for stored in fields["cameras"]
        )
        if not cameras:
            raise ValueError("its rig has no cameras")
        return cls(
            cameras, RigTolerance(**{name: float(value) for name, value in fields["tolerance"].items()})
        )

    def validate_camera(self, camera: Camera) -> None:
        """Raise InputError unless `camera` is within the tolerance of a recorded camera.

        Names and image sizes are ignored, and recorded cameras may be absent.
        """
        differences = {
            recorded.name: self._describe_differences(camera, recorded) for recorded in self.cameras
        }
        if not all(differences.values()):
            return
        nearest = min(differences, key=lambda name: (name != camera.name, sum(differences[name].values())))
        raise InputError(
            f"Camera {camera.name} is unlike every camera that the model was created for. Compared with its "
            f"{nearest}, {' and '.join(differences[nearest])}. Check the calibration and the ground frame, "
            "create a model for this rig, or set allow_other_rig (--allow-other-rig) to skip this check."
        )

    def _describe_differences(self, camera: Camera, recorded: Camera) -> dict[str, float]:
        """Return the pose and field-of-view differences from `recorded` that exceed the tolerance.

        Each key describes one difference, and its value is that difference divided by its tolerance.
        """
        pose, recorded_pose = np.array(camera.ground_from_camera), np.array(recorded.ground_from_camera)
        x, y, z = pose[:3, 3] - recorded_pose[:3, 3]
        cosine = (np.trace(pose[:3, :3].T @ recorded_pose[:3, :3]) - 1) / 2
        field_of_view_difference = abs(
            _compute_field_of_view_deg(camera.intrinsics) - _compute_field_of_view_deg(recorded.intrinsics)
        ).max()
        tolerance = self.tolerance
        checks = (
            ("it is {:.2f} m away", math.hypot(x, y), tolerance.shift_m),
            (
                "its height differs by {:.2f} m",
                abs(z - camera.ground_z + recorded.ground_z),
                tolerance.height_m,
            ),
            ("it is rotated by {:.0f}°", math.degrees(math.acos(np.clip(cosine, -1, 1))), tolerance.turn_deg),
            ("its field of view differs by {:.0f}°", field_of_view_difference, tolerance.field_of_view_deg),
        )
        return {
            template.format(value): value / max_value
            for template, value, max_value in checks
            if value > max_value
        }


def _compute_field_of_view_deg(intrinsics: Intrinsics) -> np.ndarray:
    """Return the horizontal and the vertical field of view."""
    edges = np.array(
        [
            [0, intrinsics.cy],
            [intrinsics.width, intrinsics.cy],
            [intrinsics.cx, 0],
            [intrinsics.cx, intrinsics.height],
        ]
    )
    return np.degrees(np.arccos(intrinsics.compute_approximate_rays(edges)[:, 2])).reshape(2, 2).sum(1)
