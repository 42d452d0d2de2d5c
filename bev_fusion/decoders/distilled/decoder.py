"""The Decoder implementation for distilled models."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from bev_fusion.decoders.distilled.network import DistilledBevNetwork
from bev_fusion.decoders.distilled.postprocessing import DistilledPostprocessor
from bev_fusion.decoders.distilled.projection import ContactProjection
from bev_fusion.decoders.interface import HeadOutput
from bev_fusion.decoders.lift_splat.decoder import validate_dense_layer
from bev_fusion.decoders.lift_splat.selection import OutputSelector
from bev_fusion.pooling import IncrementalPool, ScatterMap
from bev_fusion.settings import FusionSettings
from delta_perception.cameras import RectifiedCamera
from delta_perception.engine import Joint, Thresholds
from delta_perception.features import CameraFeatures, DenseLayer, Frustum
from delta_perception.models.distilled.encoder import DistilledEncoder
from delta_perception.models.distilled.lifting import IncrementalLifter
from delta_perception.models.lift_splat.config import ModelConfig, load_network
from delta_perception.models.lift_splat.network_runner import NetworkRunner
from delta_perception.models.model_file import DECODER_KEY, ModelFile


class SequencedLayer(NamedTuple):
    layer: DenseLayer
    sequence: int


class DistilledDecoder:
    """Pools the changed pixels, runs the BEV network in the engine, and decodes its output."""

    def __init__(self, file: ModelFile, settings: FusionSettings, device: torch.device) -> None:
        self.config = config = ModelConfig.from_model_file(file)
        self._hash, self._settings, self._device = file.hash, settings, device
        self._selector = OutputSelector(config, settings)
        example_input = torch.zeros(1, *config.grid_size, config.context_channels, device=device)
        thresholds = None if settings.dense else file.thresholds.get(DECODER_KEY, Thresholds())
        module = load_network(DistilledBevNetwork, file, DECODER_KEY, device)
        self.network = NetworkRunner(module, example_input.permute(0, 3, 1, 2), thresholds)
        self._pooled = self.network.input[0].permute(1, 2, 0)
        self._gain = torch.zeros(*config.grid_size, 1, device=device)
        self._visible_mask = torch.zeros(config.grid_size, dtype=torch.bool, device=device)
        self.engine = self.network.engine
        self.scatter_map: ScatterMap | None = None
        self._sequences: dict[int, int | None] = {}  # the last pooled sequence, by camera index

    def validate_features(self, features: CameraFeatures) -> SequencedLayer:
        layer = validate_dense_layer(features, self.config, self._hash, self._settings.model)
        return SequencedLayer(layer, features.sequence)

    def configure_geometry(self, geometries: Mapping[str, tuple[RectifiedCamera, Frustum]]) -> None:
        config, device = self.config, self._device
        self.projection = ContactProjection(config, [camera for camera, _ in geometries.values()], device)
        self._camera_names = list(geometries)
        self.scatter_map = self.projection.scatter_map
        self._pool = IncrementalPool(self.scatter_map)
        self.postprocessor = DistilledPostprocessor(config, self.projection.visibility, self._settings)
        self._batch = IncrementalLifter(config, len(geometries), device)
        launch = partial(self._launch_decoder, self._batch)
        self._run = Joint([self.engine], launch) if self.engine else launch
        self._active_cameras: tuple[int, ...] = ()
        self._set_active_cameras(tuple(range(len(geometries))))
        self.splat_layers(self._batch)  # the first pass pools every cell, so it must not be captured
        self.invalidate_change_masks()

    def __call__(self, inputs: Mapping[str, SequencedLayer], classes: tuple[str, ...]) -> HeadOutput:
        self._set_active_cameras(tuple(map(self._camera_names.index, inputs)))
        self._gather_inputs([inputs.get(name) for name in self._camera_names])
        self._run()
        return self.read_output(classes)

    def is_full_batch(self, inputs: Mapping[str, SequencedLayer], encoder: DistilledEncoder) -> bool:
        return (
            len(inputs) == len(self._camera_names) == len(encoder.output_layers)
            and encoder.frames.device == self._pooled.device
            and all(
                camera_input.layer.depth is layer.depth
                for camera_input, layer in zip(inputs.values(), encoder.output_layers, strict=True)
            )
        )

    def launch(self, encoder: DistilledEncoder) -> None:
        self._launch_decoder(encoder.lifter)

    def read_output(self, classes: tuple[str, ...]) -> HeadOutput:
        return self._selector(self.postprocessor.decode_output(self._active_cameras), classes)

    def invalidate_change_masks(self) -> None:
        self._sequences.clear()

    def splat_layers(self, layers: IncrementalLifter) -> None:
        """Pool the changed pixels of `layers` into the network's input."""
        pooled, _ = self._pool(layers.depth[None], layers.context[None], layers.changed, copy=False)
        torch.mul(pooled[0, 0], self._gain, out=self._pooled)

    def submit_output(self, output: Tensor, layers: IncrementalLifter) -> None:
        """Enqueue the postprocessing of the network's `output`."""
        self.postprocessor.submit_output(output, self._visible_mask, layers.context)

    def scale_thresholds(self, scale: float) -> None:
        self.network.scale_thresholds(scale)

    def reset(self) -> None:
        self.network.reset()
        self.invalidate_change_masks()

    def _launch_decoder(self, layers: IncrementalLifter) -> None:
        self.splat_layers(layers)
        self.submit_output(self.network(), layers)

    def _set_active_cameras(self, cameras: tuple[int, ...]) -> None:
        """Update the gain and the visible mask for the active `cameras`, given as indices."""
        if cameras != self._active_cameras:
            active_mask = torch.tensor(
                [index in cameras for index in range(len(self._camera_names))], device=self._device
            )
            self._visible_mask.copy_(self._gain.copy_(self.projection.compute_gain(active_mask))[..., 0] > 0)
            self._active_cameras = cameras

    def _gather_inputs(self, inputs: Sequence[SequencedLayer | None]) -> None:
        """Copy `inputs` into the batch. A change mask is valid only if the preceding frame was pooled."""
        batch = self._batch
        for index, camera_input in enumerate(inputs):
            is_consecutive = camera_input and self._sequences.get(index) == camera_input.sequence - 1
            self._sequences[index] = camera_input.sequence if camera_input else None
            _copy_or_fill(batch.depth[index], camera_input.layer.depth if camera_input else None, 0)
            _copy_or_fill(batch.context[index], camera_input.layer.context if camera_input else None, 0)
            _copy_or_fill(
                batch.changed[index],
                camera_input.layer.changed if camera_input and is_consecutive else None,
                1,
            )


def _copy_or_fill(destination: Tensor, source: Tensor | None, fill_value: int) -> None:
    if source is None:
        destination.fill_(fill_value)
    else:
        destination.copy_(source)
