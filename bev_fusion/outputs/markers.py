"""Builds RViz markers for the detections and the cameras. Does not import ROS."""

import colorsys
import zlib
from collections.abc import Iterable

import numpy as np

from bev_fusion.result import FusionResult
from delta_perception.cameras import RectifiedCamera
from delta_perception.interfaces import Fields, build_header_fields, build_pose_fields

# From visualization_msgs/Marker.
CUBE, LINE_LIST, TEXT_VIEW_FACING, DELETE_ALL = 1, 5, 9, 3
BOX_OPACITY = 0.6
LABEL_HEIGHT_M = 0.25
FRUSTUM_DEPTH_M, FRUSTUM_LINE_WIDTH_M = 0.6, 0.02
ACTIVE_COLOUR, EXCLUDED_COLOUR = (
    {"r": 0.2, "g": 0.7, "b": 1.0, "a": 1.0},
    {"r": 1.0, "g": 0.2, "b": 0.1, "a": 1.0},
)


def build_box_markers(result: FusionResult) -> Fields:
    """Return the fields of a MarkerArray with a box and a label for each detection."""
    markers = []
    for index, box in enumerate(result.detections):
        hue = zlib.crc32(box.label.encode()) / 2**32
        cube = {
            "ns": "boxes",
            "type": CUBE,
            "pose": build_pose_fields(box.x, box.y, box.z, box.yaw),
            "scale": {"x": box.length, "y": box.width, "z": box.height},
        }
        label = _build_label_marker(f"{box.label} {box.score:.2f}", box.x, box.y, box.z + box.height / 2)
        for marker, saturation, opacity in ((cube, 0.7, BOX_OPACITY), (label, 0.2, 1.0)):
            colour = dict(zip("rgb", colorsys.hsv_to_rgb(hue, saturation, 1.0), strict=True))
            markers.append(marker | {"id": index, "color": colour | {"a": opacity}})
    return _build_marker_array(result, markers)


def build_camera_markers(result: FusionResult, cameras: Iterable[RectifiedCamera]) -> Fields:
    """Return the fields of a MarkerArray with each camera's frustum and name; red if it is excluded."""
    markers = []
    for index, camera in enumerate(cameras):
        pixels = np.array([[0, 0], [1, 0], [1, 1], [0, 1]]) * (camera.width, camera.height) - 0.5
        rays = camera.compute_rays(pixels)
        corners = camera.position + FRUSTUM_DEPTH_M * rays / np.linalg.norm(rays, axis=1, keepdims=True)
        endpoints = [
            endpoint
            for corner in range(4)
            for endpoint in (camera.position, corners[corner], corners[corner], corners[corner - 1])
        ]
        frustum = {
            "ns": "frusta",
            "type": LINE_LIST,
            "pose": build_pose_fields(0.0, 0.0, 0.0),
            "scale": {"x": FRUSTUM_LINE_WIDTH_M},
            "points": [dict(zip("xyz", endpoint, strict=True)) for endpoint in endpoints],
        }
        x, y, _ = corners.mean(0)
        label = _build_label_marker(camera.name, x, y, max(corners[:, 2].max(), camera.position[2]))
        colour = ACTIVE_COLOUR if camera.name in result.cameras else EXCLUDED_COLOUR
        markers += [marker | {"id": index, "color": colour} for marker in (frustum, label)]
    return _build_marker_array(result, markers)


def _build_label_marker(text: str, x: float, y: float, top_z: float) -> Fields:
    pose = build_pose_fields(x, y, top_z + LABEL_HEIGHT_M)
    return {
        "ns": "labels",
        "type": TEXT_VIEW_FACING,
        "pose": pose,
        "scale": {"z": LABEL_HEIGHT_M},
        "text": text,
    }


def _build_marker_array(result: FusionResult, markers: list[Fields]) -> Fields:
    """Prepend a DELETE_ALL marker, so that `markers` replace all earlier ones."""
    header = {"header": build_header_fields(result.stamp_ns, result.ground_frame)}
    delete_all = {"action": DELETE_ALL, "pose": build_pose_fields(0.0, 0.0, 0.0)}
    return {"markers": [marker | header for marker in (delete_all, *markers)]}
