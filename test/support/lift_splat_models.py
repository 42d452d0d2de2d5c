"""Lift-splat models with generated weights, for tests and benchmarks."""

import math
import zlib
from dataclasses import asdict, replace

import numpy as np
import torch

from bev_fusion.decoders.lift_splat.bev_network import BevNetwork
from delta_perception.models.lift_splat.image_network import ImageNetwork
from delta_perception.models.model_file import DECODER_KEY, ENCODER_KEY, LIFT_SPLAT, ModelFile
from delta_tools.checkpoints.importing import get_checkpoint_shapes
from delta_tools.checkpoints.published import BEVDET, MODEL_CONFIGS

GAINS = {"img_backbone": 1.4, "img_bev_encoder_neck": 1.4, "occ_head": 1.4, "pts_bbox_head": 0.8}

TINY_BOXES = replace(
    BEVDET,
    classes=("person", "car"),
    picture="levelled",
    input_size=(64, 96),
    block="basic",
    trunk_width=8,
    trunk_blocks=(1, 1),
    stride=4,
    neck_channels=8,
    context_channels=8,
    depth_bins=12,
    sampling="centres",
    corner_m=(-12.0, -10.0),
    cell_size_m=0.5,
    grid_size=(40, 48),
    heights_m=(-1.0, 3.0),
    rounding="floor",
    bev_channels=(8, 8),
    bev_output_channels=8,
    head_settings={"channels": 4, "max_boxes": 50, "max_overlap": 0.2, "overlap_factors": [1.5, 1.0]},
)
TINY_VOXELS = replace(
    TINY_BOXES, classes=("car", "road"), head="voxels", head_settings={"levels": 8, "floor_classes": ["road"]}
)


def generate_weight(key, shape, gain):
    """Return the deterministic weight that the original implementation used for the reference outputs."""
    random = np.random.RandomState(zlib.crc32(key.encode()))
    if len(shape) > 1:
        values = random.standard_normal(shape) * gain / math.sqrt(math.prod(shape[1:]))
    elif key.endswith(("weight", "running_var")):
        values = random.uniform(0.7, 1.3, shape) * (0.3 if key.endswith("bn3.weight") else 1)
    else:
        values = 0.05 * random.standard_normal(shape)
    return torch.tensor(values, dtype=torch.float32)


def generate_checkpoint(name):
    """Return a generated state dict of BEVDet-R50 or FlashOcc-R50."""
    return {
        key: generate_weight(key, shape, 1 if "downsample" in key else GAINS.get(key.partition(".")[0], 1))
        for key, shape in get_checkpoint_shapes(MODEL_CONFIGS[name]).items()
    }


def make_tiny_lift_splat(config=TINY_BOXES):
    networks = {ENCODER_KEY: ImageNetwork(config), DECODER_KEY: BevNetwork(config)}
    weights = {
        f"{prefix}.{key}": generate_weight(key, tuple(tensor.shape), 1.0 if key.startswith("head") else 1.25)
        if tensor.dim()
        else tensor
        for prefix, network in networks.items()
        for key, tensor in network.state_dict().items()
    }
    if config.head == "boxes":  # keeps boxes about 1 m in size, and near their cells
        weights[f"{DECODER_KEY}.head.2.weight"][len(config.classes) :] *= 0.1
    return ModelFile(LIFT_SPLAT, asdict(config), weights)


def write_tiny_lift_splat(path, config=TINY_BOXES):
    """Write a model that accepts any cameras and detects arbitrary objects within ~10 m of the origin."""
    make_tiny_lift_splat(config).write(path)
    return path
