"""The layers' stored outputs, and the constants that their kernels read."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from delta_perception.engine.cuda.arguments import (
    CHUNK_CHANNELS,
    ActivationArguments,
    GridDivisors,
    LayerArguments,
    divide_round_up,
)
from delta_perception.engine.layers import CameraInputLayer, ConvolutionLayer, EngineLayer
from delta_perception.engine.plan import ExecutionPlan

FRAME_NUMBER, OVERFLOWED, DILATION, REFRESH_FRAMES = range(4)  # the fields of `Frame`


class DeviceState:
    """The device memory of a plan. `rows[layer]` is the layer's state, fp16 `[pixel, padded channel]`."""

    def __init__(self, plan: ExecutionPlan, device: torch.device) -> None:
        self.device = device
        self.rows = {
            layer: self.allocate_zeros(
                layer.shape.pixel_count, _compute_padded_channel_count(layer, plan), dtype=torch.float16
            )
            for layer in plan.layers
        }
        self.frame = self.allocate_zeros(4)
        camera_count = max((layer.shape.camera_count for layer in plan.layers), default=1)
        self.threshold_table = self.allocate_zeros(len(plan.layers), camera_count, dtype=torch.float32)
        self.thresholds = dict(zip(plan.layers, self.threshold_table, strict=True))
        self._constants: list[Tensor] = []

    def allocate_zeros(self, *sizes: int, dtype: torch.dtype = torch.int32) -> Tensor:
        return torch.zeros(sizes, dtype=dtype, device=self.device)

    def upload_constant(self, values: Any, dtype: torch.dtype, length: int | None = None) -> int:
        """Copy `values` to the device, zero-padding the last axis to `length`, and return the address."""
        values = torch.as_tensor(values).to(dtype)
        values = F.pad(values, (0, length - values.shape[-1])) if length else values
        self._constants.append(values.contiguous().to(self.device))
        return self._constants[-1].data_ptr()

    def get_channel_count(self, layer: EngineLayer) -> int:
        return self.rows[layer].shape[1]

    def get_state_address(self, layer: EngineLayer | None) -> int | None:
        return self.rows[layer].data_ptr() if layer else None

    def get_image(self, layer: EngineLayer) -> Tensor:
        """Return a view of the state of `layer`, `[camera, channel, row, column]`."""
        return get_image_view(self.rows[layer], layer)

    def build_dense_arguments(self, layer: EngineLayer) -> LayerArguments:
        activation = layer.activation
        return LayerArguments(
            state=self.get_state_address(layer),
            frame=self.frame.data_ptr(),
            grid=GridDivisors.from_size(layer.shape.height, layer.shape.width),
            pixel_count=layer.shape.pixel_count,
            channel_count=self.get_channel_count(layer),
            activation=ActivationArguments(
                activation.min_value, activation.max_value, activation.negative_slope
            ),
        )


def get_image_view(rows: Tensor, layer: EngineLayer) -> Tensor:
    return rows.view(*layer.shape.mask_shape, -1)[..., : layer.shape.channels].permute(0, 3, 1, 2)


def _compute_padded_channel_count(layer: EngineLayer, plan: ExecutionPlan) -> int:
    if isinstance(layer, CameraInputLayer) and all(
        _supports_half_chunks(reader, layer) for reader in plan.layers
    ):
        return CHUNK_CHANNELS // 2
    return divide_round_up(layer.shape.channels, CHUNK_CHANNELS) * CHUNK_CHANNELS


def _supports_half_chunks(reader: EngineLayer, source: EngineLayer) -> bool:
    if all(layer_input.source is not source for layer_input in reader.get_inputs()):
        return True
    if not isinstance(reader, ConvolutionLayer):
        return False
    return reader.groups == 1 and reader.input_dilation == (1, 1) and reader.residual is not source
