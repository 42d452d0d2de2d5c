"""The stored settings of a lift-splat model. Existing files must stay readable: give new fields defaults."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, get_args, get_origin, get_type_hints

import torch
from torch import nn

from delta_perception.errors import InputError
from delta_perception.features import Frustum
from delta_perception.models.model_file import ModelFile


@dataclass(frozen=True)
class ModelConfig:
    classes: tuple[str, ...]

    # `cropped` scales an image to the input width and keeps its bottom rows; `levelled` rectifies all of it.
    picture: Literal["cropped", "levelled"]
    input_size: tuple[int, int]  # height, width
    mean: tuple[float, ...]  # red, green, blue
    deviation: tuple[float, ...]

    block: Literal["basic", "bottleneck"]
    trunk_width: int
    trunk_blocks: tuple[int, ...]  # by stage
    stride: Literal[4, 8, 16, 32]  # of the layer; the neck merges the stages from that stride on
    neck_channels: int
    context_channels: int
    depth_start_m: float
    depth_step_m: float
    depth_bins: int
    # The image positions of a layer's pixels: evenly spaced from the first to the last image pixel, or at the
    # layer pixels' centres.
    sampling: Literal["ends", "centres"]

    corner_m: tuple[float, float]  # x and y
    cell_size_m: float
    grid_size: tuple[int, int]  # rows, columns
    heights_m: tuple[float, float]  # above the ground; points between them are pooled
    rounding: Literal["floor", "truncate"]

    bev_channels: tuple[int, ...]  # by stage; each halves the grid
    bev_output_channels: int
    head: str
    head_settings: Mapping[str, Any]

    @classmethod
    def from_model_file(cls, file: ModelFile) -> "ModelConfig":
        hints = get_type_hints(cls)
        for name, value in file.settings.items():
            hint = hints.get(name)
            if hint is None or (get_origin(hint) is Literal and value not in get_args(hint)):
                raise create_unsupported_setting_error(name, value)
        values: dict[str, Any] = {
            name: tuple(value) if isinstance(value, list) else value for name, value in file.settings.items()
        }
        return cls(**values)

    def build_frustum(self) -> Frustum:
        (rows, row_sampling), (columns, column_sampling) = map(self._compute_axis_sampling, self.input_size)
        return Frustum(
            "pinhole",
            rows,
            columns,
            self.depth_bins,
            *row_sampling,
            *column_sampling,
            self.depth_start_m,
            self.depth_step_m,
        )

    def _compute_axis_sampling(self, side: int) -> tuple[int, tuple[float, float]]:
        """Return the layer's pixel count for an image axis of `side` pixels, and their start and step."""
        count = -(-side // self.stride)
        if self.sampling == "ends":
            return count, (0.0, (side - 1) / (count - 1))
        return count, ((side / count - 1) / 2, side / count)


def create_unsupported_setting_error(setting: str, value: object) -> InputError:
    return InputError(
        f"The model has the setting {setting} = {value!r}, which needs a newer delta_perception. "
        "Update delta_perception."
    )


def load_network[Network: nn.Module](
    build_network: Callable[[ModelConfig], Network], file: ModelFile, network_key: str, device: torch.device
) -> Network:
    """Build a network, and load the weights of `file` that are stored under `network_key`.

    The network stays in fp32, since batch norm statistics may overflow fp16 until the engine folds them.
    """
    with torch.device("meta"):
        network = build_network(ModelConfig.from_model_file(file))
    prefix = f"{network_key}."
    weights = {
        key.removeprefix(prefix): tensor for key, tensor in file.weights.items() if key.startswith(prefix)
    }
    try:
        network.load_state_dict(weights, assign=True)
    except RuntimeError as error:
        raise InputError(f"The model's weights do not match its settings. Recreate it. {error}") from error
    return network.eval().requires_grad_(False).to(device, torch.float32)
