"""The Decoder implementation for lift-splat models."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from bev_fusion.decoders.interface import HeadOutput
from bev_fusion.decoders.lift_splat.bev_network import BevNetwork
from bev_fusion.decoders.lift_splat.heads import get_head_type
from bev_fusion.decoders.lift_splat.selection import OutputSelector
from bev_fusion.decoders.lift_splat.views import FrustumRays, GridVisibility
from bev_fusion.pooling import pool
from bev_fusion.pooling.operators import run_forward_pass
from bev_fusion.settings import FusionSettings
from delta_perception.cameras import RectifiedCamera
from delta_perception.engine import Thresholds
from delta_perception.errors import InputError
from delta_perception.features import CameraFeatures, DenseLayer, Frustum
from delta_perception.models.lift_splat.config import ModelConfig, load_network
from delta_perception.models.lift_splat.encoder import get_layer_dtype
from delta_perception.models.lift_splat.network_runner import NetworkRunner
from delta_perception.models.model_file import DECODER_KEY, ModelFile

# Beyond these limits, a camera's coverage differs too much from its precomputed GridVisibility.
MAX_TRANSLATION_M, MAX_ROTATION_RAD = 2.0, math.radians(3)
IDENTITY_MOTION = np.eye(3)


@dataclass(frozen=True, eq=False)
class _CompensatedLayer(DenseLayer):
    current_from_previous: np.ndarray


class LiftSplatDecoder:
    def __init__(self, file: ModelFile, settings: FusionSettings, device: torch.device) -> None:
        self.config = config = ModelConfig.from_model_file(file)
        self._hash, self._settings, self._device = file.hash, settings, device
        self._dtype = get_layer_dtype(device)
        self._selector = OutputSelector(config, settings)
        example_input = torch.zeros(1, *config.grid_size, config.context_channels, device=device).permute(
            0, 3, 1, 2
        )
        thresholds = None if settings.dense else file.thresholds.get(DECODER_KEY, Thresholds())
        self.network = NetworkRunner(
            load_network(BevNetwork, file, DECODER_KEY, device), example_input, thresholds
        )
        self._pooled = self.network.input.permute(0, 2, 3, 1)[None]

    def validate_features(self, features: CameraFeatures) -> DenseLayer:
        return validate_dense_layer(features, self.config, self._hash, self._settings.model)

    def compensate_motion(
        self, camera_input: DenseLayer, current_from_previous: np.ndarray
    ) -> DenseLayer | None:
        yaw_rad = math.atan2(current_from_previous[1, 0], current_from_previous[0, 0])
        if math.hypot(*current_from_previous[:2, 2]) > MAX_TRANSLATION_M or abs(yaw_rad) > MAX_ROTATION_RAD:
            return None
        return _CompensatedLayer(**vars(camera_input), current_from_previous=current_from_previous)

    def configure_geometry(self, geometries: Mapping[str, tuple[RectifiedCamera, Frustum]]) -> None:
        config, cameras = self.config, [camera for camera, _ in geometries.values()]
        self._rays = FrustumRays(config, cameras, self._device)
        self.scatter_map = self._rays.build_scatter_map()
        self.postprocessor = get_head_type(config).create_postprocessor(
            config, GridVisibility(config, cameras, self._device), self._settings
        )
        self._camera_names = list(geometries)
        shapes = (
            self.scatter_map.depth_shape[1:],
            (*self.scatter_map.pixel_shape[1:], config.context_channels),
        )
        self._batch_buffers = [torch.zeros(shape, dtype=self._dtype, device=self._device) for shape in shapes]

    def __call__(self, inputs: Mapping[str, DenseLayer], classes: tuple[str, ...]) -> HeadOutput:
        depth = self.splat_layers([inputs.get(name) for name in self._camera_names])
        output = self.postprocessor(self.network(), depth, tuple(map(self._camera_names.index, inputs)))
        return self._selector(output, classes)

    def splat_layers(self, layers: Sequence[DenseLayer | None]) -> Tensor:
        """Pool `layers` (None for an inactive camera) into the network's input, and return their depth."""
        depth = _stack_tensors([layer.depth if layer else None for layer in layers], self._batch_buffers[0])
        context = _stack_tensors(
            [layer.context if layer else None for layer in layers], self._batch_buffers[1]
        )
        if any(isinstance(layer, _CompensatedLayer) for layer in layers):
            motions = [
                layer.current_from_previous if isinstance(layer, _CompensatedLayer) else IDENTITY_MOTION
                for layer in layers
            ]
            self._pooled.copy_(
                run_forward_pass(
                    self._rays.compute_compensated_points(motions), depth[None], context[None], 1.0, "auto"
                )
            )
        else:
            self._pooled.copy_(pool(self.scatter_map, depth[None], context[None]))
        return depth

    def scale_thresholds(self, scale: float) -> None:
        self.network.scale_thresholds(scale)

    def reset(self) -> None:
        self.network.reset()


def validate_dense_layer(
    features: CameraFeatures, config: ModelConfig, model_hash: str, model: str
) -> DenseLayer:
    """Return the model layer of `features`. Raise InputError unless it matches `config` and `model_hash`."""
    camera, frustum = features.camera, config.build_frustum()
    if features.model_hash != model_hash:
        raise InputError(
            f"The features of camera {camera.name} come from the model {features.model_hash}, and the "
            f"fusion has {model}, which is {model_hash}. Give both stages the same "
            "model file."
        )
    layer, size = features.model_layer, (frustum.rows, frustum.columns)
    camera_values = (
        camera.fx,
        camera.fy,
        camera.cx,
        camera.cy,
        camera.ground_z,
        *map(sum, camera.ground_from_camera),
    )
    if not (
        isinstance(layer, DenseLayer)
        and (layer.depth.shape, layer.context.shape)
        == ((frustum.bins, *size), (*size, config.context_channels))
        and (camera.height, camera.width) == config.input_size
        and math.isfinite(sum(camera_values))
        and min(camera.fx, camera.fy) > 0
        and all(name in config.classes for name in features.classes)
        # Layers from a message are on the host. Checking device layers would synchronize the stream.
        and (layer.depth.is_cuda or bool(layer.depth.isfinite().all() and layer.context.isfinite().all()))
    ):
        raise InputError(
            f"The features of camera {camera.name} do not match their model, or are not finite. "
            f"Expected a dense layer with depth {(frustum.bins, *size)} and context "
            f"{(*size, config.context_channels)}, images of {config.input_size}, positive focal lengths and "
            f"classes among {list(config.classes)}. Run the same version of "
            "delta_perception in the backbone and the fusion."
        )
    return layer


def _stack_tensors(slices: list[Tensor | None], buffer: Tensor) -> Tensor:
    """Return the tensor that `slices` are consecutive views of, if any. Otherwise copy them into `buffer`."""
    first = slices[0]
    base = first._base if first is not None else None
    if base is not None and (base.shape, base.dtype, base.device) == (
        buffer.shape,
        buffer.dtype,
        buffer.device,
    ):
        start, stride_bytes = base.data_ptr(), base.nbytes // len(slices)
        if all(
            source is not None and source.data_ptr() == start + index * stride_bytes
            for index, source in enumerate(slices)
        ):
            return base
    for destination, source in zip(buffer, slices, strict=True):
        if source is None:
            destination.zero_()
        else:
            destination.copy_(source)
    return buffer
