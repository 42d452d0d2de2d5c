"""Reads a rig file."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import yaml

from delta_perception.cameras.body_mask import BodyMask
from delta_perception.cameras.calibration_files import StoredCalibration, read_calibration
from delta_perception.cameras.camera import Pose, to_pose
from delta_perception.cameras.intrinsics import Intrinsics
from delta_perception.cameras.rig import MAX_CAMERAS, Rig, RigCamera
from delta_perception.cameras.yaml_tree import (
    YamlEntries,
    YamlLineError,
    parse_mapping,
    parse_number,
    parse_numbers,
    parse_rigid_pose,
    parse_string,
    read_file,
    read_yaml,
)
from delta_perception.errors import InputError
from delta_perception.geometry.transforms import LINK_FROM_OPTICAL, normalize_frame_id

FORMAT_VERSION = 1
MAX_MOUNT_HEIGHT_M = 300
NO_TOPIC_VALUES = ("none", "null", "~", "false")
MAX_MASK_BYTES = 64_000_000

RIG_KEYS = ["version", "ground_frame", "cameras", "area"]
INTRINSICS_KEYS = ["width", "height", "K", "distortion_model", "D"]
MATRIX_KEYS = ["ground_from_camera", "T_world_camera"]
EXTRINSICS_KEYS = ["position", "roll_pitch_yaw_deg"]
STRING_KEYS = ["name", "image_topic", "depth_topic", "info_topic", "optical_frame"]
FILE_KEYS = ["calibration", "calibration_camera", "mask"]
CAMERA_KEYS = [*STRING_KEYS, *FILE_KEYS, *INTRINSICS_KEYS, *MATRIX_KEYS, *EXTRINSICS_KEYS]


def load_rig(path: str | Path) -> Rig:
    """Load a YAML or JSON rig file. Raise InputError, with the line number, if it is invalid."""
    path = Path(path).expanduser()
    return read_yaml(path, "rig file", partial(_parse_rig, path.parent))


def _parse_rig(directory: Path, root: yaml.Node) -> Rig:
    entries = parse_mapping(root, RIG_KEYS, "a rig file")
    if "version" in entries and parse_number(entries["version"], "version") > FORMAT_VERSION:
        raise YamlLineError(
            entries["version"],
            f"this rig file is for a newer delta_perception (version {entries['version'].value}, expected "
            f"at most {FORMAT_VERSION}). Upgrade it.",
        )
    cameras_node = entries.get("cameras", root)
    if not isinstance(cameras_node, yaml.SequenceNode):
        raise YamlLineError(
            cameras_node, "`cameras:` must hold a list, with each camera starting `- name: …`."
        )
    if len(cameras_node.value) > MAX_CAMERAS:
        raise YamlLineError(
            cameras_node, f"The rig has {len(cameras_node.value)} cameras. Give it 1 to {MAX_CAMERAS}."
        )
    cameras = _propagate_chain_poses([_parse_camera(node, directory) for node in cameras_node.value])
    ground_frame = normalize_frame_id(parse_string(entries, "ground_frame"))
    if not ground_frame and len({camera.ground_from_camera is None for camera in cameras}) > 1:
        raise YamlLineError(
            cameras_node, "only some cameras have a pose. Add ground_frame, the tf frame that it is in."
        )
    try:
        return Rig(tuple(cameras), ground_frame, _parse_area(entries))
    except InputError as error:
        raise YamlLineError(cameras_node, str(error)) from None


def _parse_area(entries: YamlEntries) -> tuple[float, ...]:
    if "area" not in entries:
        return ()
    node = entries["area"]
    if isinstance(node, yaml.MappingNode):
        axes = parse_mapping(node, ["x", "y"], "area")
        area = [number for axis in sorted(axes) for number in parse_numbers(axes, axis, (2,))]
    else:
        area = parse_numbers(entries, "area", (4,))
    if len(area) != 4 or area[0] >= area[1] or area[2] >= area[3]:
        raise YamlLineError(
            node, f"area must be [x_min, x_max, y_min, y_max], each minimum below its maximum, not {area}."
        )
    return tuple(area)


def _parse_camera(node: yaml.Node, directory: Path) -> tuple[RigCamera, StoredCalibration | None]:
    entries = parse_mapping(node, CAMERA_KEYS, "a camera")
    if not (name := parse_string(entries, "name")):
        raise YamlLineError(node, "this camera has no name. Add `name:`.")
    stored = _load_stored_calibration(entries, name, directory)
    is_depth_disabled = parse_string(entries, "depth_topic").lower() in NO_TOPIC_VALUES
    camera = RigCamera(
        name,
        parse_string(entries, "image_topic") or (stored.image_topic if stored else ""),
        parse_string(entries, "info_topic"),
        normalize_frame_id(parse_string(entries, "optical_frame")),
        stored.intrinsics if stored else _parse_intrinsics(node, entries, name),
        _parse_pose(node, entries, name),
        "" if is_depth_disabled else parse_string(entries, "depth_topic"),
        _load_mask(entries, name, directory),
        stored.rectification if stored else None,
        is_depth_disabled,
    )
    return camera, stored


def _parse_path(entries: YamlEntries, key: str, directory: Path) -> Path:
    return directory / Path(parse_string(entries, key).removeprefix("file://")).expanduser()


def _load_stored_calibration(entries: YamlEntries, name: str, directory: Path) -> StoredCalibration | None:
    if "calibration" not in entries:
        if "calibration_camera" in entries:
            raise YamlLineError(
                entries["calibration_camera"], f"camera {name} names no `calibration:` file. Add it."
            )
        return None
    if inline_keys := [key for key in INTRINSICS_KEYS if key in entries]:
        raise YamlLineError(
            entries[inline_keys[0]], f"camera {name} has both calibration and {inline_keys[0]}. Remove one."
        )
    try:
        return read_calibration(
            _parse_path(entries, "calibration", directory), parse_string(entries, "calibration_camera"), name
        )
    except InputError as error:
        raise YamlLineError(entries["calibration"], f"camera {name}: {error}") from None


def _load_mask(entries: YamlEntries, name: str, directory: Path) -> BodyMask | None:
    if "mask" not in entries:
        return None
    path = _parse_path(entries, "mask", directory)
    try:
        return BodyMask.from_image(path, read_file(path, "mask", MAX_MASK_BYTES))
    except InputError as error:
        raise YamlLineError(entries["mask"], f"camera {name}: {error}") from None


def _propagate_chain_poses(cameras: list[tuple[RigCamera, StoredCalibration | None]]) -> list[RigCamera]:
    """Derive missing poses from the pose of another camera in the same Kalibr chain."""
    ground_from_first = {
        stored.chain: np.array(camera.ground_from_camera) @ stored.camera_from_first
        for camera, stored in reversed(cameras)
        if stored and stored.chain and camera.ground_from_camera
    }
    posed_cameras = []
    for camera, stored in cameras:
        pose = camera.ground_from_camera
        if pose is None and stored and stored.chain in ground_from_first:
            pose = to_pose(ground_from_first[stored.chain] @ np.linalg.inv(stored.camera_from_first))
        posed_cameras.append(replace(camera, ground_from_camera=pose))
    return posed_cameras


def _parse_intrinsics(node: yaml.Node, entries: YamlEntries, name: str) -> Intrinsics | None:
    if not entries.keys() & INTRINSICS_KEYS:
        return None
    if missing_keys := [key for key in ("width", "height", "K") if key not in entries]:
        raise YamlLineError(
            node, f"camera {name} has incomplete intrinsics: no {' or '.join(missing_keys)}. Add it."
        )
    width, height = (parse_number(entries[key], key) for key in ("width", "height"))
    for key, pixels in (("width", width), ("height", height)):
        if not pixels.is_integer():
            raise YamlLineError(
                entries[key], f"{key} is {pixels}. Give the image's {key} in pixels, as an integer."
            )
    matrix = parse_numbers(entries, "K", (9,))
    distortion = parse_numbers(entries, "D", (0, 4, 5, 8, 12, 14)) if "D" in entries else []
    try:
        return Intrinsics.from_matrix(
            int(width), int(height), matrix, parse_string(entries, "distortion_model"), distortion
        )
    except InputError as error:
        raise YamlLineError(node, f"camera {name}: {error}") from None


def _parse_pose(node: yaml.Node, entries: YamlEntries, name: str) -> Pose | None:
    pose_keys = [key for key in MATRIX_KEYS + EXTRINSICS_KEYS if key in entries]
    if not pose_keys:
        return None
    pose = np.eye(4)
    if pose_keys == EXTRINSICS_KEYS:
        angles = np.radians(parse_numbers(entries, "roll_pitch_yaw_deg", (3,)))
        roll, pitch, yaw = (cv2.Rodrigues(rotation_vector)[0] for rotation_vector in np.diag(angles))
        pose[:3, :3] = yaw @ pitch @ roll @ LINK_FROM_OPTICAL
        pose[:3, 3] = parse_numbers(entries, "position", (3,))
    elif len(pose_keys) == 1 and pose_keys[0] in MATRIX_KEYS:
        pose = parse_rigid_pose(entries, pose_keys[0], name)
    else:
        raise YamlLineError(
            node,
            f"camera {name} has {' and '.join(pose_keys)}. Give ground_from_camera alone, or both "
            "position and roll_pitch_yaw_deg.",
        )
    if pose[2, 3] > MAX_MOUNT_HEIGHT_M:
        raise YamlLineError(
            entries[pose_keys[0]],
            f"camera {name} is at a height of {pose[2, 3]:g} m. Give its position in metres.",
        )
    return to_pose(pose)
