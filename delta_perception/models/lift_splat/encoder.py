"""The `BackboneModel` and the `Encoder` of a lift-splat model."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from delta_perception.cameras import Camera, RectifiedCamera
from delta_perception.cameras.rectification import Rectifier
from delta_perception.engine import Thresholds
from delta_perception.errors import InputError
from delta_perception.features import DenseLayer
from delta_perception.models.interface import Preprocessor
from delta_perception.models.lift_splat.config import ModelConfig, load_network
from delta_perception.models.lift_splat.cropping import CropPreprocessor
from delta_perception.models.lift_splat.image_network import ImageNetwork, split_depth_and_context
from delta_perception.models.lift_splat.network_runner import NetworkRunner
from delta_perception.models.model_file import ENCODER_KEY, ModelFile
from delta_perception.settings import BackboneSettings, format_suggestion

LAYER_NAME = "learned"


def get_layer_dtype(device: torch.device) -> torch.dtype:
    return torch.float16 if device.type == "cuda" else torch.float32


class LiftSplatModel:
    warnings: tuple[str, ...] = ()

    def __init__(self, file: ModelFile, settings: BackboneSettings, device: torch.device) -> None:
        self.config = config = ModelConfig.from_model_file(file)
        self.device, self.hash, self.rig = device, file.hash, file.rig
        if settings.input_size not in ((), config.input_size):
            raise InputError(
                f"The model {settings.model} was trained at the input size {list(config.input_size)}. Leave "
                "input_size empty."
            )
        if round(settings.max_range_m, 3) not in (
            BackboneSettings.max_range_m,
            round(config.build_frustum().compute_depths()[-1], 3),
        ):
            raise InputError(
                f"The model {settings.model} has a range that is fixed by training. Leave max_range_m at "
                f"{BackboneSettings.max_range_m:g}, and select the region with area."
            )
        if settings.classes and not config.classes:
            raise InputError(f"The model {settings.model} has learned only obstacles. Leave classes empty.")
        for name in settings.classes:
            if name not in config.classes:
                raise InputError(
                    f"The model has no class {name!r}. {format_suggestion(name, list(config.classes))}"
                )
        self.classes = tuple(dict.fromkeys(settings.classes)) or config.classes
        self.network = load_network(ImageNetwork, file, ENCODER_KEY, device)
        self.thresholds = None if settings.dense else file.thresholds.get(ENCODER_KEY, Thresholds())

    def create_preprocessor(self, camera: Camera) -> Preprocessor:
        preprocessor_class = CropPreprocessor if self.config.picture == "cropped" else Rectifier
        return preprocessor_class(camera, *self.config.input_size, self.device)

    def create_encoder(self, camera_count: int, height: int, width: int) -> "LiftSplatEncoder":
        return LiftSplatEncoder(self, camera_count)


class _LiftingNetwork(nn.Module):
    """The image network with its depth softmax and layout conversion, combined to share one CUDA graph."""

    def __init__(self, model: LiftSplatModel) -> None:
        super().__init__()
        self.network, self._bins, self._dtype = (
            model.network,
            model.config.depth_bins,
            get_layer_dtype(model.device),
        )

    def forward(self, frames: Tensor) -> tuple[Tensor, ...]:
        output = self.network(frames)
        tensors = split_depth_and_context(output, self._bins)
        return output, *(
            tensor.to(self._dtype, memory_format=torch.contiguous_format, copy=True) for tensor in tensors
        )


class LiftSplatEncoder(NetworkRunner):
    def __init__(self, model: LiftSplatModel, camera_count: int) -> None:
        example = torch.zeros(
            camera_count, *model.config.input_size, 3, dtype=torch.uint8, device=model.device
        )
        super().__init__(_LiftingNetwork(model).eval(), example, model.thresholds)
        self.frames = self.input
        self._frustum = model.config.build_frustum()
        self._valid_mask: Tensor | None = None

    def set_cameras(self, cameras: Sequence[RectifiedCamera], valid_mask: Tensor) -> None:
        """Set the valid mask: a pixel mostly outside the image, or on the robot's body, gets zero depth."""
        size = self._frustum.rows, self._frustum.columns
        layer_mask = F.adaptive_avg_pool2d(valid_mask[:, None].float(), size) > 0.5
        self._valid_mask = None if layer_mask.all() else layer_mask

    def __call__(self) -> list[DenseLayer]:
        return self.build_layers(super().__call__())

    def build_layers(self, outputs: Sequence[Tensor]) -> list[DenseLayer]:
        _, depth, context = outputs
        if self._valid_mask is not None:
            depth = depth * self._valid_mask
        changed = self.get_changed_output()
        masks = [None] * len(depth) if changed is None else changed.unbind()
        return [
            DenseLayer(LAYER_NAME, self._frustum, *tensors)
            for tensors in zip(depth.unbind(), context.unbind(), masks, strict=True)
        ]
