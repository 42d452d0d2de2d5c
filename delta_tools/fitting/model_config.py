"""The model config for a rig, and the initial backbone weights."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from bev_fusion.decoders.distilled.network import GRID_MULTIPLE
from bev_fusion.grid import MIN_DEFAULT_CELL_M, Grid
from bev_fusion.layout import compute_default_area
from delta_perception.cameras import Camera
from delta_perception.cameras.rectification import get_upright_size, rectify_camera
from delta_perception.errors import InputError
from delta_perception.features import Frustum
from delta_perception.models.distilled.contact import DISTILLED_HEAD, FIRST_CLASS_CHANNEL
from delta_perception.models.hub import WEIGHTS_FILE, fetch_hub_file
from delta_perception.models.lift_splat.config import ModelConfig
from delta_perception.models.resnet import (
    IMAGENET_MEAN,
    IMAGENET_STD,
    BasicBlock,
    NormalizeFrames,
    ResNet,
)
from delta_perception.settings import MIN_INPUT_SIDE, BackboneSettings

# ResNet-18 without its last stage, whose resolution is too low to improve accuracy.
BACKBONE_WIDTH, BACKBONE_BLOCKS = 64, (2, 2, 2)
SIDE_MULTIPLE = 16
MAX_SHORT_SIDE, MAX_LONG_SIDE = 576, 1344  # larger images are downscaled by default
BIN_COUNT, SQRT_OFFSET_STEP = 48, 0.33
MIN_DEPTH_M = 0.1
MIN_WEIGHT_MAGNITUDE = 1e-7
OBJECT_CELL_M = 0.2  # object centres have sub-cell offsets, so only obstacles need finer cells


def build_model_config(
    cameras: Sequence[Camera],
    settings: BackboneSettings,
    area: Sequence[float],
    cell_size_m: float,
    has_ranges: bool,
) -> ModelConfig:
    """Return a config without classes. An empty `area` or a `cell_size_m` of 0 is derived from `cameras`."""
    area = area or compute_covered_area(cameras, settings)
    min_cell_size_m = MIN_DEFAULT_CELL_M if has_ranges else OBJECT_CELL_M
    grid = Grid.from_area(area, cell_size_m or max(Grid.from_area(area).cell_size, min_cell_size_m))
    rows, columns = (math.ceil(side / GRID_MULTIPLE) * GRID_MULTIPLE for side in grid.shape)
    return ModelConfig(
        classes=(),
        picture="levelled",
        input_size=_select_input_size(cameras, settings),
        mean=IMAGENET_MEAN,
        deviation=IMAGENET_STD,
        block="basic",
        trunk_width=BACKBONE_WIDTH,
        trunk_blocks=BACKBONE_BLOCKS,
        stride=8,
        neck_channels=64,
        context_channels=8,
        # The depth range in which a cell is visible. The bins themselves are ground-contact offsets.
        depth_start_m=MIN_DEPTH_M,
        depth_step_m=(settings.max_range_m - MIN_DEPTH_M) / (BIN_COUNT - 1),
        depth_bins=BIN_COUNT,
        sampling="centres",
        corner_m=(grid.x_min, grid.y_min),
        cell_size_m=grid.cell_size,
        grid_size=(rows, columns),
        heights_m=(settings.obstacle_min_height_m, settings.obstacle_max_height_m),
        rounding="floor",
        bev_channels=(32, 64),
        bev_output_channels=32,
        head=DISTILLED_HEAD,
        head_settings={"root_drop_step": SQRT_OFFSET_STEP, "obstacles": False, "free_space": False},
    )


def configure_outputs(
    config: ModelConfig, classes: Sequence[str], *, obstacles: bool, free_space: bool
) -> ModelConfig:
    """Return `config` with `classes`, and with the obstacle and free-space outputs enabled as given."""
    return replace(
        config,
        classes=tuple(classes),
        context_channels=math.ceil((FIRST_CLASS_CHANNEL + len(classes)) / 8) * 8,
        head_settings={**config.head_settings, "obstacles": obstacles, "free_space": free_space},
    )


def compute_covered_area(cameras: Sequence[Camera], settings: BackboneSettings) -> tuple[float, ...]:
    """Return the default (x_min, x_max, y_min, y_max) in metres for `cameras` and `settings.max_range_m`."""
    frustum = Frustum("fan", 1, 1, 1, 0, 1, 0, 1, settings.max_range_m, 1)
    return compute_default_area(
        [(rectify_camera(camera, *get_upright_size(camera)), frustum) for camera in cameras]
    )


def _select_input_size(cameras: Sequence[Camera], settings: BackboneSettings) -> tuple[int, int]:
    if any(side % SIDE_MULTIPLE for side in settings.input_size):
        raise InputError(f"--input-size is {list(settings.input_size)}. Give multiples of {SIDE_MULTIPLE}.")
    size = max(map(get_upright_size, cameras), key=math.prod)
    scale = min(1, MAX_SHORT_SIDE / min(size), MAX_LONG_SIDE / max(size))
    default_size = (max(round(side * scale / SIDE_MULTIPLE) * SIDE_MULTIPLE, MIN_INPUT_SIDE) for side in size)
    height, width = settings.input_size or default_size
    return height, width


def load_backbone_weights(source: str) -> dict[str, Tensor]:
    """Load ResNet-18 weights from `source`: a safetensors file, its directory, or a Hugging Face name."""
    path = Path(source).expanduser()
    if path.is_dir():
        path /= WEIGHTS_FILE
    elif not path.exists() and path.suffix != ".safetensors":
        path = fetch_hub_file(source, WEIGHTS_FILE, "trunk")
    hint = "Give --trunk a ResNet-18 in safetensors form, with timm's or torchvision's names."
    try:
        weights = load_file(path)
    except (SafetensorError, OSError) as error:
        raise InputError(f"The backbone weights {path} cannot be read ({error}). {hint}") from error
    expected_state = ResNet(BasicBlock, BACKBONE_WIDTH, BACKBONE_BLOCKS, NormalizeFrames()).state_dict()
    for key, expected in expected_state.items():
        if expected.dim() and (key not in weights or weights[key].shape != expected.shape):
            raise InputError(f"{path} has no {key} of shape {list(expected.shape)}. {hint}")
    # The weights of dead channels decay towards denormals, on which a CPU is several times slower.
    selected_weights = {key: weights.get(key, expected) for key, expected in expected_state.items()}
    return {key: tensor * (tensor.abs() > MIN_WEIGHT_MAGNITUDE) for key, tensor in selected_weights.items()}
