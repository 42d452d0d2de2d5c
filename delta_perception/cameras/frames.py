"""One camera's frame, and the synchronized frames of all cameras."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Protocol

import numpy as np

from delta_perception.cameras.camera import Camera
from delta_perception.cameras.encodings import to_rgb, to_uint8
from delta_perception.cameras.pixel_sample import PixelSample
from delta_perception.geometry.odometry import Odometry

if TYPE_CHECKING:
    from torch import Tensor


class PendingUpload(Protocol):
    """An asynchronous copy of an image to a GPU, which overlaps with the wait for its frame set."""

    def done(self) -> bool: ...

    def result(self) -> "Tensor": ...


@dataclass(frozen=True, eq=False)
class DepthImage:
    """Depth along the optical axis, aligned to the colour image, at any size with the same aspect ratio."""

    values: np.ndarray  # [row, column]: uint16 millimetres or float32 metres; 0, NaN and Inf are holes
    pending_upload: PendingUpload | None = None

    @property
    def metres_per_unit(self) -> float:
        return 1.0 if self.values.dtype.kind == "f" else 0.001


@dataclass(frozen=True, eq=False)
class Frame:
    camera: Camera  # its intrinsics are scaled to this image's size
    stamp_ns: int
    pixels: np.ndarray  # in the source encoding: see `EncodingFamily`
    encoding: str = "rgb8"
    depth: DepthImage | None = None
    odometry: Odometry | None = None
    # Started by the synchronizer while it waited for the rest of the frame set.
    pending_upload: PendingUpload | None = None
    precomputed_sample: PixelSample | None = None

    @property
    def device_pixels(self) -> "Tensor | None":
        return self.pending_upload.result() if self.pending_upload else None

    @cached_property
    def pixel_sample(self) -> PixelSample:
        return self.precomputed_sample or PixelSample(self.pixels, self.encoding)

    def to_rgb(self) -> np.ndarray:
        """Convert `pixels` to uint8 RGB `[row, column, 3]`."""
        return to_uint8(to_rgb(self.pixels, self.encoding))


@dataclass(frozen=True, eq=False)
class FrameSet[Item]:
    stamp_ns: int  # of its newest frame
    frames: dict[str, Item]  # by camera; a late or inactive camera is absent
    after_jump: bool = False  # the clock jumped before this set, so earlier state is invalid
