"""Converts a FusionResult to message fields, for publishers and bags. Does not import ROS."""

from collections.abc import Callable, Collection
from typing import NamedTuple

import numpy as np

from bev_fusion.grid import UNKNOWN, Grid
from bev_fusion.occupancy.warp import warp_grid_to_odom
from bev_fusion.outputs.markers import build_box_markers
from bev_fusion.result import Detection, FusionResult
from delta_perception.interfaces import Fields, build_header_fields, build_pose_fields, build_time_fields

OCCUPANCY = "bev/occupancy"
OBSTACLES = "bev/obstacles"
SCAN = "bev/scan"
DETECTION_MAP = "bev/detection_map"
DETECTION_GRID = "bev/detection_grid"
DETECTIONS = "bev/detections"
MARKERS = "bev/markers"
VOXELS = "bev/voxels"

FLOAT32 = 7  # from sensor_msgs/PointField


def _build_header(result: FusionResult) -> Fields:
    return build_header_fields(result.stamp_ns, result.ground_frame)


def _build_grid_fields(stamp_ns: int, frame_id: str, grid: Grid, cells: np.ndarray) -> Fields:
    info = {
        "map_load_time": build_time_fields(stamp_ns),
        "resolution": grid.cell_size,
        "width": grid.columns,
        "height": grid.rows,
        "origin": build_pose_fields(grid.x_min, grid.y_min, grid.z),
    }
    return {"header": build_header_fields(stamp_ns, frame_id), "info": info, "data": cells}


def _build_grid(result: FusionResult, cells: np.ndarray) -> Fields:
    return _build_grid_fields(result.stamp_ns, result.ground_frame, result.grid, cells)


def _build_grid_in_odom(result: FusionResult, cells: np.ndarray) -> Fields:
    if result.odometry is None:  # a consumer that ignores frame_id must not receive misplaced cells
        return _build_grid(result, np.full_like(cells, UNKNOWN))
    return _build_grid_fields(
        result.stamp_ns, result.odometry.frame, *warp_grid_to_odom(result.grid, cells, result.odometry)
    )


def _build_detection_grid(result: FusionResult) -> Fields:
    unknown_bits = -(result.coverage == 0).view(np.int8)  # -1 has every bit set
    return _build_grid(result, result.detection_grid.view(np.int8) | unknown_bits) | {
        "classes": result.classes
    }


def _build_detections(result: FusionResult) -> Fields | None:
    if not result.cameras:
        return None  # an empty list would assert that there are no objects
    header = _build_header(result)
    return {"header": header, "detections": [_build_detection(header, box) for box in result.detections]}


def _build_detection(header: Fields, box: Detection) -> Fields:
    pose = build_pose_fields(box.x, box.y, box.z, box.yaw)
    return {
        "header": header,
        "results": [{"hypothesis": {"class_id": box.label, "score": box.score}, "pose": {"pose": pose}}],
        "bbox": {"center": pose, "size": {"x": box.length, "y": box.width, "z": box.height}},
    }


def _build_point_cloud(result: FusionResult, points: np.ndarray, *names: str) -> Fields:
    data = np.ascontiguousarray(points, "<f4")
    fields = [
        {"name": name, "offset": 4 * index, "datatype": FLOAT32, "count": 1}
        for index, name in enumerate(names)
    ]
    layout = {"height": 1, "width": len(data), "point_step": 4 * len(names), "row_step": data.nbytes}
    values = {"fields": fields, "data": data.reshape(-1).view(np.uint8), "is_dense": True}
    return {"header": _build_header(result)} | layout | values


def _build_obstacles(result: FusionResult) -> Fields | None:
    """Return the obstacles as a point cloud, or None if no camera is active.

    Nav2 stops the robot when the topic times out, but not on an empty cloud.
    """
    return _build_point_cloud(result, result.obstacles, "x", "y", "z") if result.cameras else None


def _build_scan(result: FusionResult) -> Fields | None:
    if not result.cameras or (scan := result.scan) is None:
        return None
    angle_max = scan.angle_min + (len(scan.ranges) - 1) * scan.angle_increment
    return {"header": _build_header(result), "angle_max": angle_max, **vars(scan)}


def _build_voxels(result: FusionResult) -> Fields | None:
    if (voxels := result.voxels) is None:
        return None
    labels = voxels.labels.reshape(len(voxels.labels), -1)
    levels, cells = np.nonzero((labels != UNKNOWN) & (labels != len(voxels.names) - 1))
    heights = voxels.z_min + (levels + 0.5) * voxels.level_height
    points = np.column_stack([result.grid.compute_cell_centres(cells), heights, labels[levels, cells]])
    return _build_point_cloud(result, points, "x", "y", "z", "label")


class OutputSpec(NamedTuple):
    message_type: str
    build_fields: Callable[[FusionResult], Fields | None]


OCCUPANCY_GRID, POINT_CLOUD = "nav_msgs/msg/OccupancyGrid", "sensor_msgs/msg/PointCloud2"
# In publishing order: the most latency-critical output first.
OUTPUTS = {
    OCCUPANCY: OutputSpec(OCCUPANCY_GRID, lambda result: _build_grid(result, result.occupancy)),
    OBSTACLES: OutputSpec(POINT_CLOUD, _build_obstacles),
    SCAN: OutputSpec("sensor_msgs/msg/LaserScan", _build_scan),
    DETECTIONS: OutputSpec("vision_msgs/msg/Detection3DArray", _build_detections),
    DETECTION_MAP: OutputSpec(OCCUPANCY_GRID, lambda result: _build_grid(result, result.detection_map)),
    DETECTION_GRID: OutputSpec("delta_perception/msg/DetectionGrid", _build_detection_grid),
    MARKERS: OutputSpec("visualization_msgs/msg/MarkerArray", build_box_markers),
    VOXELS: OutputSpec(POINT_CLOUD, _build_voxels),
}
OUTPUTS_IN_ODOM = OUTPUTS | {
    OCCUPANCY: OutputSpec(OCCUPANCY_GRID, lambda result: _build_grid_in_odom(result, result.occupancy)),
    DETECTION_MAP: OutputSpec(
        OCCUPANCY_GRID, lambda result: _build_grid_in_odom(result, result.detection_map)
    ),
}


def build_output_messages(result: FusionResult, topics: Collection[str] = OUTPUTS) -> dict[str, Fields]:
    """Return the message fields for each of `topics`, omitting those for which `result` has no data."""
    fields_by_topic = {topic: OUTPUTS[topic].build_fields(result) for topic in topics}
    return {topic: fields for topic, fields in fields_by_topic.items() if fields is not None}
