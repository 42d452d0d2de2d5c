"""The tuning adapter of each model family that `tune` supports."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch

from delta_perception.cameras import Camera
from delta_perception.errors import InputError
from delta_perception.models.detection2d.encoder import STORED_SETTINGS, Detection2DModel
from delta_perception.models.lift_splat.encoder import LiftSplatModel
from delta_perception.models.model_file import ModelFile
from delta_perception.models.registry import get_model_family, read_model
from delta_perception.settings import BackboneSettings
from delta_tools.tuning.adapter import TuningAdapter
from delta_tools.tuning.clips import ClipBuilder
from delta_tools.tuning.detection2d import Detection2DTuningAdapter
from delta_tools.tuning.distilled import DistilledTuningAdapter
from delta_tools.tuning.lift_splat import LiftSplatTuningAdapter, VoxelTuningAdapter


class TuningSetup(NamedTuple):
    file: ModelFile  # with the settings that the new thresholds are valid for
    clips: ClipBuilder
    adapter: TuningAdapter
    records_rig: bool  # False for a trained model, which keeps the rig of its training


def _prepare_detection2d(
    file: ModelFile, settings: BackboneSettings, cameras: list[Camera], device: torch.device
) -> TuningSetup:
    model = Detection2DModel(file, settings, device)
    clips = ClipBuilder(model, cameras, device)
    stored_settings = {name: getattr(model.settings, name) for name in STORED_SETTINGS}
    file = replace(file, settings={**file.settings, **stored_settings})
    return TuningSetup(file, clips, Detection2DTuningAdapter(model, clips.image_batches), records_rig=True)


def _prepare_lift_splat(
    file: ModelFile,
    settings: BackboneSettings,
    cameras: list[Camera],
    device: torch.device,
    adapter_class: type[LiftSplatTuningAdapter] | None = None,
) -> TuningSetup:
    model = LiftSplatModel(file, settings, device)
    if model.rig and not settings.allow_other_rig:
        for camera in cameras:
            model.rig.validate_camera(camera)
    clips = ClipBuilder(model, cameras, device)
    adapter_class = adapter_class or (
        VoxelTuningAdapter if model.config.head == "voxels" else LiftSplatTuningAdapter
    )
    adapter = adapter_class(file, model, list(clips.preprocessors.values()))
    return TuningSetup(file, clips, adapter, records_rig=False)


TUNING_SETUPS: dict[str, Callable[[ModelFile, BackboneSettings, list[Camera], torch.device], TuningSetup]] = {
    "detection2d": _prepare_detection2d,
    "distilled": partial(_prepare_lift_splat, adapter_class=DistilledTuningAdapter),
    "lift_splat": _prepare_lift_splat,
}


def prepare_tuning(settings: BackboneSettings, cameras: list[Camera], device: torch.device) -> TuningSetup:
    """Load `settings.model` and create its tuning adapter for `cameras`."""
    file = read_model(settings.model)
    family = get_model_family(file, settings.model)
    if family.name not in TUNING_SETUPS:
        raise InputError(
            f"The model {settings.model} is of the family {family.name!r}, which cannot be tuned. "
            f"tune supports {', '.join(TUNING_SETUPS)}."
        )
    return TUNING_SETUPS[family.name](file, settings, cameras, device)
