"""The interface from the backbone stage to the fusion stage: one camera's frame as depth and context."""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np
from torch import Tensor

from delta_perception.cameras.camera import RectifiedCamera
from delta_perception.geometry.odometry import Odometry

OBJECT_LAYER_NAME, MEASURED_LAYER_NAME = "objects", "measured"  # values of a layer's `name`
# An object layer's context holds one score per class, followed by these channels.
OBJECT_CHANNELS = ("bearing", "range", "range_sigma", "lateral_sigma", "length", "width", "height", "yaw")
# The measured layer is a polar grid with one row and one context channel per surface type.
# A hole is ground in the field of view with no valid depth. An edge is floor that borders a drop-off.
SURFACE_CHANNELS = ("floor", "obstacle", "hole", "edge")


class CameraHealth(IntEnum):
    """The condition of a camera's image stream.

    A DARK or STALLING camera still detects objects, but its colour image is no evidence of free space.
    """

    OK = 0
    COVERED = 1
    FROZEN = 2
    DARK = 3
    STALLING = 4  # images repeat, but not yet for `frozen_after_s`

    @property
    def is_operational(self) -> bool:
        return self not in (CameraHealth.COVERED, CameraHealth.FROZEN)


@dataclass(frozen=True)
class Frustum:
    """The coordinates of a layer's pixels and depth bins. Index `i` of an axis is at `start + i * step`.

    With the projection `pinhole`, columns and rows are in pixels of the rectified image, and depth is along
    the optical axis. With `fan` (a polar grid), columns are bearings in radians, anticlockwise from the
    camera's heading, depth is the horizontal range, and rows only separate the objects on one bearing.
    With `contact`, columns and rows are as for `pinhole`, and depth is the square root of the offset in
    pixels down to the object's ground contact.
    """

    projection: str
    rows: int
    columns: int
    bins: int
    row_start: float
    row_step: float
    column_start: float
    column_step: float
    depth_start: float
    depth_step: float

    def compute_depths(self) -> np.ndarray:
        return self.depth_start + self.depth_step * np.arange(self.bins)


@dataclass(frozen=True, eq=False)
class SparseLayer:
    """The non-zero pixels of `depth[bin, row, column]` and `context[row, column, channel]`. Read-only."""

    name: str
    frustum: Frustum
    pixels: Tensor  # int32 [pixel]: row * columns + column, each at most once
    depth: Tensor  # float32 [pixel, bin]; in a measured layer bool, true for bins that contain the surface
    context: Tensor  # float32 [pixel, channel]


@dataclass(frozen=True, eq=False)
class DenseLayer:
    """A layer with every pixel, in fp16 on a GPU. Read-only views that the next frame set overwrites."""

    name: str
    frustum: Frustum
    depth: Tensor  # [bin, row, column]
    context: Tensor  # [row, column, channel]
    # bool [row, column]: the pixels that differ from this camera's frame `sequence - 1`. None: unknown.
    changed: Tensor | None


@dataclass(frozen=True, eq=False)
class CameraFeatures:
    """The backbone stage's output for one frame of one camera."""

    camera: RectifiedCamera
    stamp_ns: int
    sequence: int  # per-camera frame counter
    model_hash: str
    classes: tuple[str, ...]
    health: CameraHealth
    model_layer: SparseLayer | DenseLayer  # the encoder's output
    # These three fields let a receiver reassemble the sender's frame set without waiting for a timeout.
    source: str  # the same for all cameras of one backbone stage
    set_stamp_ns: int
    set_size: int
    odometry: Odometry | None = None  # at `stamp_ns`
    range_layer: SparseLayer | None = None  # from the camera's depth image, if this frame has one
    after_jump: bool = False  # the clock jumped before this frame; a receiver derives it from the stamps

    @property
    def layers(self) -> tuple[SparseLayer | DenseLayer, ...]:
        """The layers that are present, in the order of the `features` message."""
        return (self.model_layer, self.range_layer) if self.range_layer else (self.model_layer,)
