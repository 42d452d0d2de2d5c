"""Loads a DETR with a ResNet backbone from the Hugging Face format into this package's modules."""

import hashlib
import json
import re
from dataclasses import dataclass, fields
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from delta_perception.errors import InputError
from delta_perception.models.detection2d.detr_transformer import DetrTransformer, TransformerConfig
from delta_perception.models.hub import resolve_model_files
from delta_perception.models.model_file import DETR, ModelFile
from delta_perception.models.resnet import ResNet50

BACKBONE_PREFIX = "model.backbone.conv_encoder.model."
SUPPORTED_CONFIG_VALUES = {
    "model_type": "detr",
    "dilation": False,
    "position_embedding_type": "sine",
    "activation_function": "relu",
}


@dataclass(frozen=True)
class Detr:
    backbone: ResNet50
    transformer: DetrTransformer
    labels: tuple[str, ...]  # by the classifier's index
    weights_hash: str


def load_detr(model: str, device: torch.device) -> Detr:
    """Load `model`, a directory or a name on the hub. On a GPU the modules are in fp16."""
    return build_detr(read_detr(model), model, device)


def read_detr(model: str) -> ModelFile:
    """Read the configuration and the weights of `model`, unmodified, into a `ModelFile`."""
    config_path, weights_path = resolve_model_files(model)
    try:
        config = dict(json.loads(config_path.read_bytes()))
    except (ValueError, TypeError, OSError) as error:
        raise InputError(
            f"{config_path} is not a DETR configuration ({error!r}). Download it again."
        ) from error
    try:
        return ModelFile(DETR, {"config": config}, load_file(weights_path))
    except (SafetensorError, OSError) as error:
        raise InputError(
            f"{weights_path} cannot be read ({error}). Delete it and download it again."
        ) from error


def build_detr(file: ModelFile, source: str, device: torch.device) -> Detr:
    """Build the modules from `file` on `device`. `source` names the model in error messages."""
    transformer_config, labels = _read_config(file.settings["config"], source)
    weights = {key: value.to(device, copy=True) for key, value in file.weights.items()}
    backbone_weights = {
        key.removeprefix(BACKBONE_PREFIX): weights.pop(key) for key in list(weights) if BACKBONE_PREFIX in key
    }
    if "conv1.weight" not in backbone_weights or "model.input_projection.weight" not in weights:
        raise InputError(f"{source} is not a DETR with a ResNet backbone, like facebook/detr-resnet-50.")
    transformer_weights = {_to_transformer_key(key): value for key, value in weights.items()}
    projection = transformer_weights["input_projection.weight"] = transformer_weights[
        "input_projection.weight"
    ].flatten(1)
    block_counts = tuple(
        sum(bool(re.fullmatch(rf"layer{stage}\.\d+\.conv1\.weight", key)) for key in backbone_weights)
        for stage in range(1, 5)
    )
    with torch.device("meta"):  # random initialization takes longer than loading the weights
        backbone = ResNet50(len(backbone_weights["conv1.weight"]), block_counts)
        transformer = DetrTransformer(transformer_config, projection.shape[1], len(labels))
    for module, values in ((backbone, backbone_weights), (transformer, transformer_weights)):
        _load_weights(module, values, source)
        module.eval().requires_grad_(False).to(device, torch.half if device.type == "cuda" else torch.float)
    return Detr(backbone, transformer, labels, _compute_weights_hash(backbone_weights | transformer_weights))


def _compute_weights_hash(weights: dict[str, Tensor]) -> str:
    """Hash `weights` in fp16, so that the fp32 and fp16 copies of a model have the same hash."""
    digest = hashlib.sha256()
    for key in sorted(weights):
        digest.update(weights[key].half().contiguous().cpu().numpy().data)
    return digest.hexdigest()[:16]


def _read_config(config: dict[str, Any], source: str) -> tuple[TransformerConfig, tuple[str, ...]]:
    try:
        unsupported = [
            key for key, value in SUPPORTED_CONFIG_VALUES.items() if config.get(key, value) != value
        ]
        if not unsupported:
            names = {int(index): str(name) for index, name in config["id2label"].items()}
            transformer_config = TransformerConfig(
                *(int(config[field.name]) for field in fields(TransformerConfig))
            )
            return transformer_config, tuple(names[index] for index in range(len(names)))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(
            f"{source} has no DETR configuration ({error!r}). Download the model again."
        ) from error
    key = unsupported[0]
    raise InputError(
        f"{source} has {key} = {config[key]!r}. Use a model with {SUPPORTED_CONFIG_VALUES[key]!r} there."
    )


def _to_transformer_key(hub_key: str) -> str:
    return re.sub(r"^(encoder|decoder|bbox_predictor)\.", r"\1_", hub_key.removeprefix("model."))


def _load_weights(module: nn.Module, values: dict[str, Tensor], source: str) -> None:
    expected_shapes = {key: value.shape for key, value in module.state_dict().items()}
    actual_shapes = {key: value.shape for key, value in values.items()}
    mismatched_keys = sorted(
        {key for key, _ in expected_shapes.items() ^ actual_shapes.items() if "num_batches" not in key}
    )
    if mismatched_keys:
        raise InputError(
            f"{source} does not match its configuration: {len(mismatched_keys)} tensors are missing, extra "
            f"or of another shape, such as {', '.join(mismatched_keys[:3])}. Use both files of one DETR with "
            "a ResNet backbone."
        )
    module.load_state_dict(values, strict=False, assign=True)
