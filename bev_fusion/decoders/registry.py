"""The decoder of each model family in `delta_perception.models.registry`."""

from collections.abc import Callable
from typing import Any

import torch

from bev_fusion.decoders.detection2d.decoder import Detection2DDecoder
from bev_fusion.decoders.distilled.decoder import DistilledDecoder
from bev_fusion.decoders.interface import Decoder
from bev_fusion.decoders.lift_splat.decoder import LiftSplatDecoder
from bev_fusion.settings import FusionSettings
from delta_perception.errors import InputError
from delta_perception.models.model_file import ModelFile
from delta_perception.models.registry import get_model_family, identify_model, read_model

type DecoderFactory = Callable[[FusionSettings, torch.device], Decoder[Any]]


def bind_model_file(
    create_decoder: Callable[[ModelFile, FusionSettings, torch.device], Decoder[Any]],
) -> DecoderFactory:
    """Return a factory that reads the model file, for a decoder that has weights."""
    return lambda settings, device: create_decoder(read_model(settings.model), settings, device)


DECODERS: dict[str, DecoderFactory] = {
    "detection2d": Detection2DDecoder,
    "distilled": bind_model_file(DistilledDecoder),
    "lift_splat": bind_model_file(LiftSplatDecoder),
}


def load_decoder(settings: FusionSettings, device: torch.device) -> Decoder[Any]:
    """Load the decoder of `settings.model` onto `device`."""
    header = identify_model(settings.model)
    family = get_model_family(header, settings.model)
    if settings.learned_free_space and not family.has_learned_free_space(header.settings):
        raise InputError(
            f"The model {settings.model} has not learned free space. Fit one to a recording with depth or a "
            "lidar, and check that the fit report confirms it, or turn learned_free_space off."
        )
    return DECODERS[family.name](settings, device)
