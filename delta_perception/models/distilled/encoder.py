"""The `BackboneModel` and the `Encoder` of a distilled model."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from delta_perception.cameras import RectifiedCamera
from delta_perception.engine import Joint
from delta_perception.errors import InputError
from delta_perception.features import DenseLayer
from delta_perception.models.distilled.contact import build_contact_frustum
from delta_perception.models.distilled.lifting import IncrementalLifter, compute_valid_mask
from delta_perception.models.lift_splat.encoder import LAYER_NAME, LiftSplatModel
from delta_perception.models.lift_splat.network_runner import NetworkRunner
from delta_perception.models.model_file import ModelFile
from delta_perception.settings import BackboneSettings


def has_learned_free_space(stored_settings: Mapping[str, Any]) -> bool:
    """Whether the model with these stored settings passed the free-space check of `fit`."""
    return bool(stored_settings["head_settings"]["free_space"])


class DistilledModel(LiftSplatModel):
    def __init__(self, file: ModelFile, settings: BackboneSettings, device: torch.device) -> None:
        super().__init__(file, settings, device)
        requested, default = (
            (source.obstacle_min_height_m, source.obstacle_max_height_m)
            for source in (settings, BackboneSettings)
        )
        if self.config.head_settings["obstacles"] and requested not in (default, self.config.heights_m):
            min_height, max_height = self.config.heights_m
            raise InputError(
                f"The model {settings.model} has learned obstacles from {min_height:g} to {max_height:g} m "
                "above the ground. Set obstacle_min_height_m and obstacle_max_height_m to those values, or "
                "fit a model with yours."
            )
        if faults := file.notes.get("fit", {}).get("faults"):
            self.warnings = (
                f"The model {settings.model} came out poor when it was fitted: {'; '.join(faults)}.",
            )

    def create_encoder(self, camera_count: int, height: int, width: int) -> "DistilledEncoder":  # type: ignore[override]
        return DistilledEncoder(self, camera_count)


class DistilledEncoder(NetworkRunner):
    def __init__(self, model: LiftSplatModel, camera_count: int) -> None:
        example = torch.zeros(
            camera_count, *model.config.input_size, 3, dtype=torch.uint8, device=model.device
        )
        super().__init__(model.network, example, model.thresholds)
        self.frames = self.input
        self.lifter = lifter = IncrementalLifter(model.config, camera_count, model.device)
        self._run = Joint([self.engine], self.launch) if self.engine else self.launch
        frustum = build_contact_frustum(model.config)
        self.output_layers = [
            DenseLayer(LAYER_NAME, frustum, *tensors)
            for tensors in zip(lifter.depth, lifter.context, lifter.changed, strict=True)
        ]

    def set_cameras(self, cameras: Sequence[RectifiedCamera], valid_mask: Tensor) -> None:
        self.lifter.valid_mask.copy_(compute_valid_mask(valid_mask, self.output_layers[0].frustum))

    def reset(self, cameras: list[int] | None = None) -> None:
        super().reset(cameras)
        self.lifter.reset()

    def launch(self) -> None:
        self.lifter(super().__call__(), self.get_changed_output())

    def __call__(self) -> list[DenseLayer]:
        self._run()
        return self.output_layers
