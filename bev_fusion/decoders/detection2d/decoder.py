"""The default model's decoder. It has no weights, so it accepts any detector's object layers."""

from collections.abc import Mapping

import numpy as np
import torch

from bev_fusion.decoders.detection2d.object_kernels import KERNEL_SOURCES, CudaObjectHead
from bev_fusion.decoders.detection2d.objects import ObjectHead
from bev_fusion.decoders.detection2d.observations import Observations
from bev_fusion.decoders.interface import HeadOutput
from bev_fusion.grid import Grid
from bev_fusion.layout import CameraLayout, LayerGeometry, compute_default_area
from bev_fusion.result import Detection
from bev_fusion.settings import FusionSettings
from bev_fusion.validation import ObjectFeatures, validate_object_features
from delta_perception.cuda import load_kernels
from delta_perception.errors import InputError
from delta_perception.features import OBJECT_CHANNELS, CameraFeatures, DenseLayer
from delta_perception.models.detection2d.object_layers import build_object_layers


class Detection2DDecoder:
    def __init__(self, settings: FusionSettings, device: torch.device) -> None:
        self._settings, self._device = settings, device
        if settings.area:
            Grid.from_area(settings.area, settings.cell_size_m)  # rejects an oversized grid at start-up
        if device.type == "cuda":
            load_kernels(KERNEL_SOURCES, device)

    def validate_features(self, features: CameraFeatures) -> ObjectFeatures:
        if isinstance(features.model_layer, DenseLayer):
            raise InputError(
                f"The features of camera {features.camera.name} come from the model {features.model_hash}, "
                f"and the fusion has {self._settings.model}. Give both stages the same model file."
            )
        return validate_object_features(features)

    def compensate_motion(
        self, camera_input: ObjectFeatures, current_from_previous: np.ndarray
    ) -> ObjectFeatures:
        """Return the objects of `camera_input` relative to the camera after the 3 x 3 planar motion."""
        camera, context = camera_input.features.camera, camera_input.context.copy()
        bearing, distance, *_, yaw = context[:, -len(OBJECT_CHANNELS) :].T
        position, heading = complex(*camera.position[:2]), np.exp(1j * camera.heading_rad)
        rotation, translation = complex(*current_from_previous[:2, 0]), complex(*current_from_previous[:2, 2])
        offsets = (
            (position + distance * np.exp(1j * bearing) * heading) * rotation + translation - position
        ) / heading
        bearing[:], distance[:] = np.angle(offsets), abs(offsets)
        yaw += np.angle(rotation)
        [layer] = build_object_layers([camera_input.layer.frustum], np.zeros(len(context), int), context)
        return ObjectFeatures(camera_input.features, layer, layer.context.numpy())

    def configure_geometry(self, geometries: Mapping[str, LayerGeometry]) -> None:
        ground_z = next(iter(geometries.values()))[0].ground_z
        area = self._settings.area or compute_default_area(list(geometries.values()))
        grid = Grid.from_area(area, self._settings.cell_size_m, ground_z)
        self._layout = CameraLayout(geometries, grid, self._device)
        self._head = ObjectHead(self._layout, self._device)
        self._cuda_head: CudaObjectHead | None = None

    def __call__(self, inputs: Mapping[str, ObjectFeatures], classes: tuple[str, ...]) -> HeadOutput:
        layout = self._layout
        cameras = tuple(map(layout.camera_names.index, inputs))
        if self._device.type == "cuda":
            if self._cuda_head is None or self._cuda_head.classes != classes:
                self._cuda_head = CudaObjectHead(
                    layout, self._head, classes, self._settings.min_score, self._device
                )
            return self._cuda_head(dict(zip(cameras, inputs.values(), strict=True)))
        detection_grid = np.zeros((len(classes), *layout.grid.shape), np.uint8)
        objects = self._detect_objects(list(inputs.values()), cameras, classes, detection_grid)
        return HeadOutput(layout.grid, objects, detection_grid, layout.get_coverage(cameras)[0])

    def scale_thresholds(self, scale: float) -> None:
        """Do nothing: this decoder has no thresholds."""

    def reset(self) -> None:
        """Do nothing: this decoder keeps no state between frames."""

    def _detect_objects(
        self,
        inputs: list[ObjectFeatures],
        cameras: tuple[int, ...],
        classes: tuple[str, ...],
        detection_grid: np.ndarray,
    ) -> list[Detection]:
        """Return the detections of `inputs`, and write the class scores into `detection_grid`."""
        layout, head = self._layout, self._head
        counts = [len(camera_input.context) for camera_input in inputs]
        if not any(counts):
            return []
        context = np.concatenate([camera_input.context for camera_input in inputs])
        observations = Observations.from_context(context, np.repeat(cameras, counts), layout.cameras)
        class_ids = np.unique(observations.class_id)  # the other classes' channels are zero
        layers = {camera: camera_input.layer for camera, camera_input in zip(cameras, inputs, strict=True)}
        pooled = layout.polar_map.pool_layers(layers, head.build_context(observations, class_ids))
        scores = head.compute_scores(pooled, layout.get_coverage(cameras)[1])
        detection_grid[class_ids] = (scores * 100).round_().clamp_(0, 100).byte().cpu().numpy()
        peaks, channels = head.find_peaks(scores)
        detections = head.build_detections(observations, peaks, class_ids[channels], cameras, classes)
        return [detection for detection in detections if detection.score >= self._settings.min_score]
