"""The default model's encoder: DETR's backbone in the engine, its transformer, and box lifting."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from importlib.resources import files

import torch
from torch import Tensor

from delta_perception.cameras.camera import Camera, RectifiedCamera
from delta_perception.cameras.rectification import Rectifier, get_upright_size
from delta_perception.cuda import synchronize_stream
from delta_perception.cuda.graphs import GraphedFunction
from delta_perception.engine import Joint, Thresholds, convert_cached_module
from delta_perception.features import OBJECT_CHANNELS, SparseLayer
from delta_perception.models.detection2d.detr import build_detr
from delta_perception.models.detection2d.ground_classes import select_classes
from delta_perception.models.detection2d.lifting_kernel import create_box_lifter
from delta_perception.models.model_file import ENCODER_KEY, ModelFile
from delta_perception.settings import BackboneSettings

TUNED_WEIGHTS_HASH = "35c13e95fceba1ae"  # facebook/detr-resnet-50
STORED_SETTINGS = ("input_size", "classes")
STRIDE = 32
# Within the range of DETR's training sizes. Smaller images are upscaled, which improves recall.
SHORT_SIDE, MAX_LONG_SIDE = 576, 1344


class Detection2DModel:
    """The `BackboneModel` of a DETR."""

    warnings: tuple[str, ...] = ()

    def __init__(self, file: ModelFile, settings: BackboneSettings, device: torch.device) -> None:
        # The settings that the model was tuned with apply unless the user overrides them.
        stored_settings = {
            name: getattr(settings, name) or file.settings.get(name, ()) for name in STORED_SETTINGS
        }
        self.settings = settings = replace(settings, **stored_settings)
        self.device, self.rig = device, file.rig
        self.detr = build_detr(file, settings.model, device)
        self.classes = select_classes(settings.classes, self.detr.labels)
        self.hash = self.detr.weights_hash
        # Thresholds are specific to one set of weights. With other weights, only equal values are skipped.
        self.thresholds = file.thresholds.get(ENCODER_KEY, Thresholds())
        if self.hash == TUNED_WEIGHTS_HASH and not file.thresholds:
            self.thresholds = Thresholds.from_json((files(__package__) / "detr_thresholds.json").read_bytes())
        if settings.dense:
            self.detr.backbone.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def create_preprocessor(self, camera: Camera) -> Rectifier:
        return Rectifier(camera, *self.compute_input_size(*get_upright_size(camera)), self.device)

    def create_encoder(self, camera_count: int, height: int, width: int) -> "Detection2DEncoder":
        return Detection2DEncoder(self, camera_count, height, width)

    def compute_input_size(self, height: int, width: int) -> tuple[int, int]:
        """Return the network's input height and width for an upright image of `height` by `width`."""
        if self.settings.input_size:
            short_side, long_side = sorted(self.settings.input_size)
            return (
                (long_side, short_side)
                if height > width
                else (self.settings.input_size[0], self.settings.input_size[1])
            )
        scale = min(SHORT_SIDE / min(height, width), MAX_LONG_SIDE / max(height, width))
        rows, columns = (max(int(side * scale / STRIDE + 0.5), 2) * STRIDE for side in (height, width))
        return rows, columns


class Detection2DEncoder:
    """The `Encoder` of a DETR. It returns one object layer for each camera."""

    def __init__(self, model: Detection2DModel, camera_count: int, height: int, width: int) -> None:
        self._model = model
        self.frames = torch.zeros(camera_count, height, width, 3, dtype=torch.uint8, device=model.device)
        self._network = None
        if not model.settings.dense:
            self._network = convert_cached_module(model.detr.backbone, self.frames, model.thresholds)
            self.frames = self._network.input

        transformer = model.detr.transformer
        self._positional_weights = transformer.build_positional_weights(
            -(-height // STRIDE), -(-width // STRIDE)
        )
        query_count = len(transformer.query_position_embeddings.weight)
        self._probabilities = torch.zeros(camera_count, query_count, len(model.detr.labels))
        self._boxes = torch.zeros(camera_count, query_count, 4)
        self._is_first_frame = True
        shape, on_gpu = (camera_count, query_count, 2 + len(OBJECT_CHANNELS)), model.device.type == "cuda"
        self._host_boxes = torch.zeros(shape, pin_memory=on_gpu)

    def set_cameras(self, cameras: Sequence[RectifiedCamera], valid_mask: Tensor) -> None:
        model = self._model
        self._lifter = create_box_lifter(
            cameras, valid_mask, model.detr.labels, model.classes, model.settings.max_range_m
        )
        self._detect_boxes: Callable[[], Tensor] = self._detect_objects_in_changed_cameras
        if model.device.type == "cuda":
            self._detect_boxes = (
                Joint([self._network], self._detect_objects_in_all_cameras)
                if self._network
                else GraphedFunction(self._detect_objects_in_all_cameras, model.device)
            )

    def scale_thresholds(self, scale: float) -> None:
        if self._network and scale != self._network.threshold_scale:
            self._network.threshold_scale = scale

    def reset(self, cameras: list[int] | None = None) -> None:
        self._is_first_frame = True
        if self._network:
            self._network.reset(cameras)

    @property
    def work_share(self) -> float:
        return self._network.last_frame.work_share if self._network else 1.0

    def get_changed_input(self) -> Tensor:
        return (
            self._network.changed_input()
            if self._network
            else torch.ones_like(self.frames[..., 0], dtype=torch.bool)
        )

    def __call__(self) -> Sequence[SparseLayer]:
        projected = self._detect_boxes()
        synchronize_stream(self._model.device)
        return self._lifter.build_layers(projected)

    def _compute_features(self) -> Tensor:
        features: Tensor = (
            self._network(self.frames, copy=False)
            if self._network
            else self._model.detr.backbone(self.frames)
        )
        return features

    def _detect_objects_in_all_cameras(self) -> Tensor:
        """Detect objects in every camera: on a GPU that is faster than querying which cameras changed."""
        transformer = self._model.detr.transformer
        features = self._compute_features().to(transformer.input_projection.weight.dtype)
        projected = self._lifter.project_boxes(*transformer(features, self._positional_weights))
        return self._host_boxes.copy_(projected, non_blocking=True)

    def _detect_objects_in_changed_cameras(self) -> Tensor:
        features, changed = self._compute_features(), torch.ones(len(self.frames), dtype=torch.bool)
        if (
            self._network
            and not self._is_first_frame
            and (mask := self._network.changed_outputs()[0]) is not None
        ):
            changed = mask.flatten(1).any(1)
        if changed.any():
            predictions = self._model.detr.transformer(features[changed], self._positional_weights)
            self._probabilities[changed], self._boxes[changed] = predictions
        self._is_first_frame = False
        return self._lifter.project_boxes(self._probabilities, self._boxes)
