"""The protocols that the backbone stage requires of a model."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from delta_perception.cameras import Camera, Frame, RectifiedCamera
from delta_perception.engine import DeltaNetwork
from delta_perception.features import DenseLayer, SparseLayer
from delta_perception.models.recorded_rig import RecordedRig


class Preprocessor(Protocol):
    """Converts one camera's frames to a model's input images."""

    camera: RectifiedCamera  # the input image's size and geometry
    valid_mask: Tensor  # the pixels with image content

    def __call__(self, frame: Frame, gain: float, out: Tensor) -> None:
        """Write uint8 RGB `[row, column, 3]` into `out`. `gain` is the factor that normalizes contrast."""


class Encoder(Protocol):
    """Runs a model for cameras of one image size. Write their images into `frames`, then call it."""

    frames: Tensor  # uint8 [camera, row, column, 3]

    @property
    def work_share(self) -> float:
        """The fraction of the dense multiplications that the last call performed."""

    def set_cameras(self, cameras: Sequence[RectifiedCamera], valid_mask: Tensor) -> None:
        """Set the cameras' geometry. Required before the first frame."""

    def scale_thresholds(self, scale: float) -> None: ...

    def reset(self, cameras: list[int] | None = None) -> None: ...

    def get_changed_input(self) -> Tensor:
        """Return bool `[camera, row, column]`: the input pixels that the last call stored as changed."""

    def __call__(self) -> Sequence[SparseLayer | DenseLayer]:
        """Encode `frames`, and return one layer for each camera.

        A layer is a SparseLayer if its projection is `fan`, and a DenseLayer otherwise.
        """


class FusibleEncoder(Protocol):
    """An encoder whose work has fixed shapes, so that it can share a CUDA graph with its decoder."""

    engine: DeltaNetwork | None  # None in dense mode
    output_layers: Sequence[DenseLayer]  # one for each camera; `launch` overwrites their tensors

    def launch(self) -> None:
        """Enqueue the work of one call, without waiting for the device."""


class BackboneModel(Protocol):
    """A loaded model, which creates the preprocessors and the encoders."""

    classes: tuple[str, ...]
    hash: str
    rig: RecordedRig | None
    warnings: tuple[str, ...]  # shown to the user

    def create_preprocessor(self, camera: Camera) -> Preprocessor: ...

    def create_encoder(self, camera_count: int, height: int, width: int) -> Encoder: ...
