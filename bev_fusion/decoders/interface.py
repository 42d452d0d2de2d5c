"""The interface between the fusion stage and a model's decoder."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

import numpy as np

from bev_fusion.grid import Grid
from bev_fusion.result import Detection, Voxels
from delta_perception.cameras import RectifiedCamera
from delta_perception.features import CameraFeatures, Frustum

if TYPE_CHECKING:
    from bev_fusion.pooling import ScatterMap
    from delta_perception.engine import DeltaNetwork


@dataclass(frozen=True, eq=False)
class HeadOutput:
    """A decoder's output for one frame set. Arrays have the dtypes and axes of those in a FusionResult."""

    grid: Grid
    objects: list[Detection]  # by descending score; a centre may lie outside the grid
    detection_grid: np.ndarray
    coverage: np.ndarray
    occupancy: np.ndarray | None = None  # only from a model that predicts occupancy
    voxels: Voxels | None = None
    footprints: np.ndarray | None = None  # `draw_footprints` of `objects`, if the decoder computed it


class Decoder[DecoderInput](Protocol):
    def validate_features(self, features: CameraFeatures) -> DecoderInput:
        """Return the decoder input for one camera's `features`, or raise InputError. Changes no state.

        A decoder that has weights must reject a `features.model_hash` other than its own.
        """

    def configure_geometry(self, geometries: Mapping[str, tuple[RectifiedCamera, Frustum]]) -> None:
        """Build the maps for `geometries`, which share a ground plane. An InputError changes no state."""

    def __call__(self, inputs: Mapping[str, DecoderInput], classes: tuple[str, ...]) -> HeadOutput:
        """Decode `inputs`: one for each active camera, in the order of the geometries. It may be empty."""

    def scale_thresholds(self, scale: float) -> None: ...

    def reset(self) -> None: ...


@runtime_checkable
class MotionCompensator[DecoderInput](Protocol):
    """A decoder that can compensate for the robot's motion between its cameras' frames."""

    def compensate_motion(
        self, camera_input: DecoderInput, current_from_previous: np.ndarray
    ) -> DecoderInput | None:
        """Transform `camera_input` by the 3 x 3 planar motion. Return None if the motion is too large."""


@runtime_checkable
class FusibleDecoder[DecoderInput](Decoder[DecoderInput], Protocol):
    """A decoder that can read a FusibleEncoder's buffers in place, so that both run in one CUDA graph."""

    engine: "DeltaNetwork | None"  # None in dense mode
    scatter_map: "ScatterMap | None"  # replaced whenever the geometry changes, which invalidates a graph

    def is_full_batch(self, inputs: Mapping[str, DecoderInput], encoder: Any) -> bool:
        """Return whether `inputs` are exactly the output layers of `encoder`, for all configured cameras."""

    def launch(self, encoder: Any) -> None:
        """Enqueue the decoding of the output layers of `encoder`, without waiting for the device."""

    def read_output(self, classes: tuple[str, ...]) -> HeadOutput:
        """Wait for the work of `launch`, and return its result."""

    def invalidate_change_masks(self) -> None:
        """Make the next call pool every pixel, because `launch` has changed the pooled state."""
