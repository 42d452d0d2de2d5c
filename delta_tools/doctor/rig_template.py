"""Formats a rig file with the known calibration, and placeholders for the rest."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import yaml
from scipy.spatial.transform import Rotation

from delta_perception.cameras import Camera, Rig, RigCamera
from delta_perception.cameras.rig_file import FORMAT_VERSION
from delta_perception.geometry.transforms import LINK_FROM_OPTICAL

FILE_HEADER = """\
# A rig file template. Its values override camera_info and tf: delete a camera's intrinsics or pose to use
# those instead, as a movable camera must. Check your edits with `delta-perception doctor --rig`.
"""
CALIBRATION_PLACEHOLDER = """\
    # This camera did not work. Fill in the values that the report lists as missing:
    # calibration: camera_info.yaml
    # position: [0.0, 0.0, 1.0]              # metres: x forward, y left, z up
    # roll_pitch_yaw_deg: [0.0, 15.0, 0.0]   # a positive pitch looks down
"""


def format_rig_template(rig: Rig, working_cameras: Mapping[str, Camera], ground_frame: str) -> str:
    """Return a rig file for `rig`. Cameras that are not in `working_cameras` get placeholders."""
    text = (
        FILE_HEADER
        + _format_yaml_lines({"version": FORMAT_VERSION, "ground_frame": ground_frame}, "")
        + "cameras:\n"
    )
    for entry in rig.cameras:
        camera = working_cameras.get(entry.name)
        lines = _format_yaml_lines(
            _get_topic_entries(entry) | (_get_calibration_entries(camera) if camera else {}), "    "
        )
        text += f"  - {lines.lstrip()}{'' if camera else CALIBRATION_PLACEHOLDER}"
    return text


def _format_yaml_lines(entries: dict[str, Any], indent: str) -> str:
    lines = []
    for key, value in entries.items():
        style = None if str(value).isprintable() else '"'
        yaml_list = yaml.safe_dump([value], default_flow_style=True, default_style=style, width=10**6)
        lines.append(f"{indent}{key}: {yaml_list.strip()[1:-1]}\n")
    return "".join(lines)


def _get_topic_entries(entry: RigCamera) -> dict[str, Any]:
    keys = ("name", "image_topic", "info_topic", "depth_topic")
    return {key: getattr(entry, key) for key in keys if getattr(entry, key)}


def _get_calibration_entries(camera: Camera) -> dict[str, Any]:
    intrinsics, ground_from_camera = camera.intrinsics, np.array(camera.ground_from_camera)
    # A camera that points straight down is in gimbal lock, where any split of roll and yaw is valid.
    with warnings.catch_warnings(action="ignore"):
        angles = Rotation.from_matrix(ground_from_camera[:3, :3] @ LINK_FROM_OPTICAL.T).as_euler(
            "xyz", degrees=True
        )
    return {
        "width": intrinsics.width,
        "height": intrinsics.height,
        "K": intrinsics.matrix.ravel().round(4).tolist(),
        "distortion_model": intrinsics.model,
        "D": list(intrinsics.distortion),
        "position": (ground_from_camera[:3, 3].round(4) + 0.0).tolist(),
        "roll_pitch_yaw_deg": (angles.round(4) + 0.0).tolist(),
    }
