"""Models for tests."""

import json
import os
from dataclasses import asdict
from pathlib import Path

import torch
from safetensors.torch import save_file

from delta_perception.models.detection2d.detr import BACKBONE_PREFIX
from delta_perception.models.detection2d.detr_transformer import DetrTransformer, TransformerConfig
from delta_perception.models.resnet import ResNet50
from delta_perception.settings import BackboneSettings

LABELS = ("N/A", "person", "car", "clock")
BOX = (0.55, 0.5, 0.12, 0.5)


def get_model_source():
    """Return the real default model: the directory in DELTA_PERCEPTION_MODEL, or its name on the hub."""
    return os.environ.get("DELTA_PERCEPTION_MODEL") or BackboneSettings().model


def write_tiny_model(directory, box=BOX, seed=0):
    """Write a small random DETR that detects one person near `box`: normalized (cx, cy, width, height).

    The box varies slightly with the image, so that tests detect a stale or swapped frame.
    """
    transformer_config = TransformerConfig(32, 1, 1, 2, 32, 1, 2, 32)
    with torch.random.fork_rng([]), torch.no_grad():
        torch.manual_seed(seed)
        backbone, transformer = (
            ResNet50(16, (1, 1, 1, 1)),
            DetrTransformer(transformer_config, 512, len(LABELS)),
        )
        transformer.input_projection.weight *= 30
        transformer.class_labels_classifier.bias[LABELS.index("person")] = 10
        transformer.bbox_predictor_layers[-1].weight *= 0.2
        transformer.bbox_predictor_layers[-1].bias.copy_(torch.tensor(box).logit())
    weights = {BACKBONE_PREFIX + key: value for key, value in backbone.state_dict().items()}
    for key, value in transformer.state_dict().items():
        key = key.replace("_layers.", ".layers.").replace("decoder_layernorm", "decoder.layernorm")
        prefix = "" if key.startswith(("class_", "bbox_")) else "model."
        weights[prefix + key] = value[..., None, None] if key == "input_projection.weight" else value
    directory = Path(directory)
    directory.mkdir(parents=True, exist_ok=True)
    save_file(weights, directory / "model.safetensors")
    config = {"model_type": "detr", "id2label": dict(enumerate(LABELS)), **asdict(transformer_config)}
    (directory / "config.json").write_text(json.dumps(config))
    return directory
