"""Identifies a checkpoint by its keys, and converts its tensors to the encoder's and decoder's layout."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from typing import NamedTuple

import torch
from torch import Tensor

from bev_fusion.decoders.lift_splat.bev_network import BevNetwork
from bev_fusion.decoders.lift_splat.boxes import BOX_CHANNELS
from delta_perception.cameras import Camera
from delta_perception.errors import InputError
from delta_perception.models.lift_splat.config import ModelConfig
from delta_perception.models.lift_splat.image_network import ImageNetwork
from delta_perception.models.model_file import DECODER_KEY, ENCODER_KEY, LIFT_SPLAT, ModelFile
from delta_perception.models.recorded_rig import RecordedRig
from delta_tools.checkpoints.published import MODEL_CONFIGS, NUSCENES_RIG, PUBLISHED_RIG_TOLERANCE

MAX_REPORTED_KEYS = 5
BATCH_COUNTER_KEY = "num_batches_tracked"  # only training reads it, and some tools strip it
HEAD_BRANCHES = ("heatmap", "reg", "height", "dim", "rot", "vel")  # in the head's channel order

# Model key prefix to checkpoint key prefix. {} is a placeholder for each of HEAD_BRANCHES.
KEY_PREFIXES = {
    "image_half.trunk.": "img_backbone.",
    "image_half.laterals.0.": "img_neck.lateral_convs.0.conv.",
    "image_half.laterals.1.": "img_neck.lateral_convs.1.conv.",
    "image_half.smooth.": "img_neck.fpn_convs.0.conv.",
    "image_half.lift.": "img_view_transformer.depth_net.",
    "bev_half.stages.": "img_bev_encoder_backbone.layers.",
    "bev_half.join.0.conv.": "img_bev_encoder_neck.conv.0.",
    "bev_half.join.0.bn.": "img_bev_encoder_neck.conv.1.",
    "bev_half.join.1.conv.": "img_bev_encoder_neck.conv.3.",
    "bev_half.join.1.bn.": "img_bev_encoder_neck.conv.4.",
    "bev_half.refine.conv.": "img_bev_encoder_neck.up2.1.",
    "bev_half.refine.bn.": "img_bev_encoder_neck.up2.2.",
    "bev_half.project.": "img_bev_encoder_neck.up2.4.",
}
HEAD_PREFIXES = {
    "boxes": {
        "bev_half.head.0.": "pts_bbox_head.shared_conv.",
        "bev_half.head.1.": "pts_bbox_head.task_heads.0.{}.0.",
        "bev_half.head.2.": "pts_bbox_head.task_heads.0.{}.1.",
    },
    "voxels": {
        "bev_half.head.0.": "occ_head.final_conv.conv.",
        "bev_half.head.2.": "occ_head.predicter.0.",
        "bev_half.head.4.": "occ_head.predicter.2.",
    },
}

TensorShape = tuple[int, ...]


class _TensorConversion(NamedTuple):
    """Computes one model tensor from checkpoint tensors."""

    source_shapes: dict[str, TensorShape]  # by checkpoint key
    convert: Callable[[list[Tensor]], Tensor] = torch.cat


def convert_checkpoint(
    weights: Mapping[str, Tensor], source: str, cameras: Sequence[Camera] = ()
) -> ModelFile:
    """Convert the checkpoint tensors `weights` to a model file.

    `source` names the checkpoint in errors. `cameras` is the training rig; empty selects the nuScenes rig.
    """
    actual_shapes = {
        key: tuple(tensor.shape) for key, tensor in weights.items() if not key.endswith(BATCH_COUNTER_KEY)
    }
    shapes_by_model = {name: get_checkpoint_shapes(config) for name, config in MODEL_CONFIGS.items()}
    name = min(MODEL_CONFIGS, key=lambda name: len(shapes_by_model[name].items() ^ actual_shapes.items()))
    _check_keys(actual_shapes, shapes_by_model[name], name, source)
    if invalid_keys := [key for key in actual_shapes if not _is_valid_tensor(key, weights[key])]:
        raise InputError(
            f"{source} is corrupt, or its training diverged. "
            + _format_key_list("Tensors with invalid values", invalid_keys)
            + "Use another checkpoint."
        )
    converted_weights = {
        key: conversion.convert(
            [weights[source_key].detach().float() for source_key in conversion.source_shapes]
        )
        for key, conversion in _build_conversions(MODEL_CONFIGS[name]).items()
    }
    rig = RecordedRig(tuple(cameras), PUBLISHED_RIG_TOLERANCE) if cameras else NUSCENES_RIG
    return ModelFile(
        LIFT_SPLAT, asdict(MODEL_CONFIGS[name]), converted_weights, rig=rig, notes={"imported": name}
    )


def get_checkpoint_shapes(config: ModelConfig) -> dict[str, TensorShape]:
    """Return, by key, the shapes of the tensors that the authors' code saves for `config`."""
    return {
        key: shape
        for conversion in _build_conversions(config).values()
        for key, shape in conversion.source_shapes.items()
    }


def _build_conversions(config: ModelConfig) -> dict[str, _TensorConversion]:
    with torch.device("meta"):
        networks = {ENCODER_KEY: ImageNetwork(config), DECODER_KEY: BevNetwork(config)}
    return {
        f"{prefix}.{key}": _build_conversion(f"{prefix}.{key}", tuple(tensor.shape), config)
        for prefix, network in networks.items()
        for key, tensor in network.state_dict().items()
    }


def _build_conversion(key: str, shape: TensorShape, config: ModelConfig) -> _TensorConversion:
    if key.endswith(BATCH_COUNTER_KEY):
        return _TensorConversion({}, lambda _: torch.tensor(0))
    prefixes = KEY_PREFIXES | HEAD_PREFIXES[config.head]
    [source_key] = (
        source_prefix + key.removeprefix(model_prefix)
        for model_prefix, source_prefix in prefixes.items()
        if key.startswith(model_prefix)
    )
    if source_key == "img_backbone.conv1.weight":  # the checkpoint expects BGR input
        return _TensorConversion({source_key: shape}, lambda tensors: tensors[0].flip(1))
    if re.fullmatch(r"occ_head\.predicter\.\d\.weight", source_key):
        return _TensorConversion({source_key: shape[:2]}, lambda tensors: tensors[0].reshape(shape).clone())
    if "{}" not in source_key:
        return _TensorConversion({source_key: shape})
    branch_keys, width = map(source_key.format, HEAD_BRANCHES), config.head_settings["channels"]
    if "{}.0." in source_key:
        return _TensorConversion(dict.fromkeys(branch_keys, (width, *shape[1:])))
    outputs = zip(branch_keys, (len(config.classes), *BOX_CHANNELS.values()), strict=True)
    if len(shape) == 1:
        return _TensorConversion({branch_key: (channel_count,) for branch_key, channel_count in outputs})
    return _TensorConversion(
        {branch_key: (channel_count, width, *shape[2:]) for branch_key, channel_count in outputs},
        lambda tensors: torch.block_diag(*(tensor.flatten(1) for tensor in tensors)).view(shape),  # type: ignore[no-untyped-call]
    )


def _check_keys(
    actual_shapes: dict[str, TensorShape],
    expected_shapes: dict[str, TensorShape],
    model_name: str,
    source: str,
) -> None:
    if actual_shapes == expected_shapes:
        return
    shape_mismatches = [
        f"{key} is {actual_shapes[key]}, not {shape}"
        for key, shape in expected_shapes.items()
        if actual_shapes.get(key, shape) != shape
    ]
    raise InputError(
        f"{source} is not a complete {' or '.join(MODEL_CONFIGS)} checkpoint. "
        f"It is nearest to {model_name}. "
        + _format_key_list("Missing keys", [key for key in expected_shapes if key not in actual_shapes])
        + _format_key_list("Unexpected keys", [key for key in actual_shapes if key not in expected_shapes])
        + _format_key_list("Mismatched shapes", shape_mismatches)
        + "Use one trained with BEVDet's bevdet-r50.py or FlashOCC's flashocc-r50.py."
    )


def _is_valid_tensor(key: str, values: Tensor) -> bool:
    is_finite = values.is_floating_point() and bool(values.float().isfinite().all())
    return is_finite and not (key.endswith("running_var") and bool(values.min() < 0))


def _format_key_list(title: str, keys: list[str]) -> str:
    suffix = f" and {len(keys) - MAX_REPORTED_KEYS} more" if len(keys) > MAX_REPORTED_KEYS else ""
    return f"{title}: {'; '.join(keys[:MAX_REPORTED_KEYS])}{suffix}. " if keys else ""
