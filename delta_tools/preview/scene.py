"""The grid and the detections of one timestamp, parsed from rclpy or rosbags messages."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from bev_fusion.grid import Grid
from bev_fusion.result import Detection
from delta_perception.interfaces import to_nanoseconds


@dataclass(frozen=True, eq=False)
class MarkerSet:
    """Ground points or grid cells to highlight, with their legend entry."""

    name: str
    colour: tuple[int, int, int]
    points: Sequence[tuple[float, float]] = ()
    cells: np.ndarray | None = None  # bool [row, column]

    @property
    def count(self) -> int:
        return len(self.points) if self.cells is None else int(self.cells.sum())


@dataclass(frozen=True, eq=False)
class PreviewScene:
    """The contents of one preview image, apart from the camera views."""

    stamp_ns: int
    ground_frame: str
    grid: Grid
    occupancy: np.ndarray  # int8 [row, column]
    objects: list[Detection]
    marker_sets: list[MarkerSet] = field(default_factory=list)

    @classmethod
    def from_messages(cls, occupancy: Any, detections: Any) -> "PreviewScene":
        """Parse an OccupancyGrid and a Detection3DArray. `detections` is None if no camera was active."""
        info, header = occupancy.info, occupancy.header
        origin = info.origin.position
        grid = Grid(origin.x, origin.y, info.resolution, info.width, info.height, origin.z)
        cells = np.asarray(occupancy.data, np.int8).reshape(grid.shape)
        objects = [_parse_detection(message) for message in detections.detections] if detections else []
        return cls(to_nanoseconds(header.stamp), header.frame_id, grid, cells, objects)

    @cached_property
    def box_corners(self) -> np.ndarray:
        """The corners of the objects' boxes in the ground frame, in perimeter order.

        The axes are `[object, (bottom, top), corner, (x, y, z)]`.
        """
        return np.reshape([_compute_box_corners(box) for box in self.objects], (-1, 2, 4, 3))


def _compute_box_corners(box: Detection) -> np.ndarray:
    cos, sin = math.cos(box.yaw), math.sin(box.yaw)
    local_corners = np.array([(1, 1), (-1, 1), (-1, -1), (1, -1)]) * (box.length / 2, box.width / 2)
    footprint = local_corners @ np.array([(cos, sin), (-sin, cos)]) + (box.x, box.y)
    return np.array(
        [np.column_stack([footprint, np.full(4, box.z + z_offset * box.height)]) for z_offset in (-0.5, 0.5)]
    )


def _parse_detection(message: Any) -> Detection:
    centre, rotation, size = message.bbox.center.position, message.bbox.center.orientation, message.bbox.size
    hypothesis = message.results[0].hypothesis
    yaw = 2 * math.atan2(rotation.z, rotation.w)
    return Detection(
        hypothesis.class_id, centre.x, centre.y, centre.z, size.x, size.y, size.z, yaw, hypothesis.score
    )
