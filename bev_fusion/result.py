"""The fusion stage's output for one stamp."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from bev_fusion.grid import FREE, OCCUPIED, UNKNOWN, Grid
from bev_fusion.occupancy.scan import ClearingScan, compute_scan
from delta_perception.geometry.odometry import Odometry

__all__ = ["FREE", "OCCUPIED", "UNKNOWN", "Detection", "FusionResult", "Voxels"]

OBSTACLE_POINT_HEIGHT_M = 0.3


@dataclass(frozen=True, init=False)
class Detection:
    """A box in the ground frame. `z` is its centre, and `length` lies along `yaw`."""

    label: str
    x: float
    y: float
    z: float
    length: float
    width: float
    height: float
    yaw: float
    score: float

    def __init__(
        self,
        label: str,
        x: float,
        y: float,
        z: float,
        length: float,
        width: float,
        height: float,
        yaw: float,
        score: float,
    ) -> None:
        # The generated __init__ of a frozen dataclass is three times slower, which matters for many objects.
        vars(self).update(
            label=label, x=x, y=y, z=z, length=length, width=width, height=height, yaw=yaw, score=score
        )


@dataclass(frozen=True, eq=False)
class Voxels:
    """Semantic occupancy: a stack of voxels on each cell of the grid."""

    names: tuple[str, ...]  # indexed by label; the last is empty space
    labels: np.ndarray  # int8 [level, row, column], lowest level first; UNKNOWN outside the cameras' view
    z_min: float  # the lowest level's bottom, in the ground frame
    level_height: float


@dataclass(frozen=True, eq=False)
class FusionResult:
    """The grids and the detections of one frame set, in `ground_frame`."""

    stamp_ns: int  # of the newest fused image
    ground_frame: str
    grid: Grid
    cameras: tuple[str, ...]  # the active cameras
    classes: tuple[str, ...]
    detections: tuple[Detection, ...]  # by descending score
    occupancy: np.ndarray  # int8 [row, column]: OCCUPIED, FREE or UNKNOWN
    detection_map: np.ndarray  # int8 [row, column]: the covering object's score, 1 to 100, or UNKNOWN
    detection_grid: np.ndarray  # uint8 [class, row, column]: scores from 0 to 100
    coverage: np.ndarray  # uint8 [row, column]: how many of `cameras` cover the cell; read-only
    voxels: Voxels | None = None  # only from a model of semantic occupancy
    left_out: Mapping[str, str] = field(default_factory=dict)  # the reason, by excluded camera
    odometry: Odometry | None = None  # at `stamp_ns`
    blind_radius_m: float = 0.0

    @cached_property
    def obstacles(self) -> np.ndarray:
        """float32 `[point, 3]` in the ground frame: one point above the centre of each occupied cell."""
        cells = np.flatnonzero(self.occupancy == OCCUPIED)
        points = np.full((len(cells), 3), self.grid.z + OBSTACLE_POINT_HEIGHT_M, np.float32)
        points[:, :2] = self.grid.compute_cell_centres(cells)
        return points

    @cached_property
    def scan(self) -> ClearingScan | None:
        """The free range on each bearing. None if no free space begins at `blind_radius_m`."""
        return compute_scan(self.grid, self.occupancy, self.blind_radius_m)
