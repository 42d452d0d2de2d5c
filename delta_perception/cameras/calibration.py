"""Resolves each camera's intrinsics and extrinsics from the rig file, camera_info and tf."""

from typing import Any

import numpy as np

from delta_perception.cameras.camera import Camera, to_pose
from delta_perception.cameras.camera_info import (
    compute_calibration_key,
    parse_camera_from_rectified,
    parse_intrinsics,
)
from delta_perception.cameras.intrinsics import Intrinsics
from delta_perception.cameras.rig import DEFAULT_GROUND_FRAME, Rig, RigCamera
from delta_perception.errors import InputError
from delta_perception.geometry.odometry import Odometry
from delta_perception.geometry.transforms import (
    LINK_FROM_OPTICAL,
    NotCalibratedError,
    TransformBuffer,
    normalize_frame_id,
)

POSE_TOLERANCE = 1e-4  # metres and radians; a smaller change is not worth rebuilding for
ALIGNMENT_TOLERANCE = 0.005
MAX_UPWARD_PITCH_SINE = np.sin(np.radians(50))


class RigCalibration:
    """Stores the latest camera_info and tf of a rig, and resolves them to a `Camera` for each image."""

    def __init__(self, rig: Rig, ground_frame: str = "", ground_z: float = 0.0, odom_frame: str = "") -> None:
        self.transforms = TransformBuffer()
        self._rig_frame = rig.ground_frame
        self._rig_cameras = {camera.name: camera for camera in rig.cameras}
        has_poses = any(camera.ground_from_camera for camera in rig.cameras)
        self._configured_frame = (
            normalize_frame_id(ground_frame)
            or rig.ground_frame
            or (DEFAULT_GROUND_FRAME if has_poses else "")
        )
        self.ground_frame = self._configured_frame  # empty until it is inferred from tf
        self._reference_frame = ""
        self._ground_z = ground_z
        self._camera_infos: dict[str, Any] = {}
        self._cameras: dict[str, Camera] = {}
        self._odom_frame = normalize_frame_id(odom_frame)
        self._calibration_keys: dict[str, object] = {}
        # By rigidly mounted camera: the inputs from which its entry in `_cameras` was computed.
        self._cache_keys: dict[str, object] = {}

    def add_camera_info(self, name: str, info: Any) -> None:
        calibration_key = compute_calibration_key(info)
        if self._calibration_keys.get(name) != calibration_key:
            self._camera_infos[name], self._calibration_keys[name] = info, calibration_key
            self._cache_keys.pop(name, None)

    def lookup_odometry(self, stamp_ns: int) -> Odometry | None:
        """Return the ground frame's pose in the odometry frame at `stamp_ns`, or None if tf lacks it."""
        try:
            ancestors = self.transforms.get_path_to_root(self.ground_frame)[1:]
            frame = self._odom_frame or next((frame for frame in ancestors if frame.endswith("odom")), "")
            if not frame:
                return None
            pose = self.transforms.lookup_transform(frame, self.ground_frame, stamp_ns, extrapolate=True)
        except InputError:
            return None
        return Odometry.from_pose(frame, pose)

    def validate_depth_alignment(self, name: str, image_frame: str, depth_frame: str) -> None:
        """Raise InputError if tf has an offset between `depth_frame` and the colour camera's frame."""
        frames = (
            self._rig_cameras[name].optical_frame or normalize_frame_id(image_frame),
            normalize_frame_id(depth_frame),
        )
        if frames[1] in (frames[0], normalize_frame_id(image_frame)):
            return
        try:
            offset = self.transforms.lookup_transform(*frames, 0)
        except NotCalibratedError:
            return
        if abs(offset - np.eye(4)).max() > ALIGNMENT_TOLERANCE:
            raise InputError(
                f"its depth images are in the frame {frames[1]!r} and its colour images in {frames[0]!r}. "
                "Use the topic whose depth is aligned to the colour image."
            )

    def resolve_camera(self, name: str, frame_id: str, stamp_ns: int) -> Camera:
        """Return the camera for an image header: the same object while its calibration is unchanged."""
        if self._cache_keys.get(name) == (frame_id, self.transforms.version, self.ground_frame):
            return self._cameras[name]
        rig_camera = self._rig_cameras[name]
        try:
            intrinsics, camera_from_image = rig_camera.get_image_geometry() or self._parse_image_geometry(
                rig_camera
            )
            pose, mount_frame = self._resolve_pose(rig_camera, normalize_frame_id(frame_id), stamp_ns)
            pose = pose @ camera_from_image
        except InputError as error:
            raise type(error)(f"Camera {name}: {error}") from None
        camera = self._cameras.get(name)
        if (
            camera is None
            or (camera.intrinsics, camera.ground_frame) != (intrinsics, self.ground_frame)
            or abs(pose - camera.ground_from_camera).max() > POSE_TOLERANCE
        ):
            try:
                camera = Camera(
                    name, intrinsics, to_pose(pose), self.ground_frame, self._ground_z, rig_camera.mask
                )
            except InputError as error:
                # An inferred ground frame may be only the root of the partial tf tree received so far.
                raise (InputError if self._configured_frame else NotCalibratedError)(str(error)) from None
            self._cameras[name] = camera
        if self.transforms.is_rigid(self.ground_frame, mount_frame):
            self._cache_keys[name] = frame_id, self.transforms.version, self.ground_frame
        return camera

    def _parse_image_geometry(self, rig_camera: RigCamera) -> tuple[Intrinsics, np.ndarray]:
        if rig_camera.name not in self._camera_infos:
            raise NotCalibratedError(
                f"no calibration has arrived on {rig_camera.info_topic or 'its camera_info topic'}. "
                "Publish its camera_info there, or give its width, height and K in a rig file."
            )
        info = self._camera_infos[rig_camera.name]
        camera_from_image = parse_camera_from_rectified(info) if rig_camera.is_rectified else np.eye(4)
        return parse_intrinsics(info, rig_camera.is_rectified), camera_from_image

    def _resolve_pose(self, rig_camera: RigCamera, image_frame: str, stamp_ns: int) -> tuple[np.ndarray, str]:
        """Return `ground_from_camera`, and the frame to which the camera is attached."""
        info = self._camera_infos.get(rig_camera.name)
        if rig_camera.ground_from_camera:
            pose = np.array(rig_camera.ground_from_camera)
            if self._rig_frame not in ("", self.ground_frame):
                pose = self.transforms.lookup_transform(self.ground_frame, self._rig_frame, stamp_ns) @ pose
            if pose[2, 2] > MAX_UPWARD_PITCH_SINE:
                raise InputError(
                    f"its pose in the rig file points upwards (the optical axis has z={pose[2, 2]:.2f}). A "
                    "matrix must transform from the optical frame (x right, y down, z forward) to the ground "
                    "frame, and a positive pitch looks down."
                )
            return pose, self._rig_frame or self.ground_frame
        frame = (
            rig_camera.optical_frame
            or image_frame
            or (normalize_frame_id(info.header.frame_id) if info else "")
        )
        return self._lookup_pose(frame, stamp_ns), frame

    def _lookup_pose(self, frame: str, stamp_ns: int) -> np.ndarray:
        if not frame:
            raise InputError(
                "its images have no frame_id. Set one in the driver, or give its pose in a rig file."
            )
        if not self._configured_frame:
            # One camera determines the ground frame for all. Infer it each time, as tf arrives incrementally.
            self._reference_frame = self._reference_frame if self._cameras else frame
            self.ground_frame = self.transforms.infer_ground_frame(self._reference_frame)
        pose = self.transforms.lookup_transform(self.ground_frame, frame, stamp_ns)
        optical_frames = [
            child
            for child in self.transforms.get_children(frame)
            if self._is_optical_frame(frame, child, stamp_ns)
        ]
        if optical_frames or pose[2, 2] > MAX_UPWARD_PITCH_SINE:
            raise InputError(
                f"its images are stamped with {frame!r}, which is a link frame (x forward, z up) and not an "
                "optical one (z forward, y down). Set the driver's frame_id, or optical_frame in a rig "
                f"file, to {repr(optical_frames[0]) if optical_frames else 'the optical frame'}."
            )
        return pose

    def _is_optical_frame(self, parent: str, child: str, stamp_ns: int) -> bool:
        if "optical" not in child or "optical" in parent:
            return False
        rotation = self.transforms.lookup_transform(parent, child, stamp_ns)[:3, :3]
        return bool(abs(rotation - LINK_FROM_OPTICAL).max() < 0.1)
