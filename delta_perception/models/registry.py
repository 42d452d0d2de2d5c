"""The registry of model families, and loading by the `model` setting.

A family's name is that of its directory here and in `bev_fusion/decoders`.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from delta_perception.errors import InputError
from delta_perception.models.detection2d.detr import read_detr
from delta_perception.models.detection2d.encoder import Detection2DModel
from delta_perception.models.distilled.contact import DISTILLED_HEAD
from delta_perception.models.distilled.encoder import DistilledModel, has_learned_free_space
from delta_perception.models.hub import find_model_file
from delta_perception.models.interface import BackboneModel
from delta_perception.models.lift_splat.encoder import LiftSplatModel
from delta_perception.models.model_file import DETR, LIFT_SPLAT, ModelFile, ModelHeader, read_model_header
from delta_perception.settings import BackboneSettings


@dataclass(frozen=True)
class ModelFamily:
    """Models that share an encoder and a decoder, and how their model files are recognised."""

    name: str
    architecture: str  # as stored in the model file
    create_model: Callable[[ModelFile, BackboneSettings, torch.device], BackboneModel]
    head: str | None = None  # the stored `head` setting; None matches any
    has_learned_free_space: Callable[[Mapping[str, Any]], bool] = lambda stored_settings: False


# The first match wins.
MODEL_FAMILIES = [
    ModelFamily("detection2d", DETR, Detection2DModel),
    ModelFamily("distilled", LIFT_SPLAT, DistilledModel, DISTILLED_HEAD, has_learned_free_space),
    ModelFamily("lift_splat", LIFT_SPLAT, LiftSplatModel),
]


def get_model_family(stored: ModelFile | ModelHeader, model: str) -> ModelFamily:
    """Return the family of `stored`, or raise InputError. `model` names it in the message."""
    for family in MODEL_FAMILIES:
        if family.architecture == stored.architecture and family.head in (None, stored.settings.get("head")):
            return family
    supported = ", ".join(sorted({family.architecture for family in MODEL_FAMILIES}))
    raise InputError(
        f"{model} has the architecture {stored.architecture!r}, which needs a newer delta_perception. This "
        f"version supports {supported}. Update delta_perception."
    )


def identify_model(model: str) -> ModelHeader:
    """Return the header of the `model` setting without reading weights or downloading anything."""
    path = find_model_file(model)
    return read_model_header(path) if path else ModelHeader(DETR, {})


def read_model(model: str) -> ModelFile:
    """Read `model`: a model file, a directory or a name on the Hugging Face hub."""
    path = find_model_file(model)
    if not path:
        return read_detr(model)
    get_model_family(read_model_header(path), model)  # rejects an unknown family before reading weights
    return ModelFile.read(path)


def load_model(settings: BackboneSettings, device: torch.device) -> BackboneModel:
    """Load the encoder side of `settings.model` onto `device`."""
    file = read_model(settings.model)
    return get_model_family(file, settings.model).create_model(file, settings, device)
