"""Packs a convolution's weights for `convolution.cu`, and launches the kernel."""

from ctypes import Structure, c_int, c_void_p
from enum import IntEnum
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from delta_perception.cuda import KernelSource, load_kernel
from delta_perception.engine.activations import ActivationType
from delta_perception.engine.cuda.arguments import (
    CHANNEL_TILE_SIZE,
    CHUNK_CHANNELS,
    KERNEL_DIRECTORY,
    WARP_SIZE,
    FastDivisor,
    LayerArguments,
    declare_fields,
    divide_round_up,
)
from delta_perception.engine.cuda.state import DeviceState
from delta_perception.engine.layers import ConvolutionLayer

WARPS_PER_BLOCK = 4
STEP_TERMS = 64
FRAGMENT_PIXELS = 16


class GatherMode(IntEnum):
    SAME_PIXEL = 0
    WINDOW = 1
    NARROW_WINDOW = 2
    DILATED_INPUT_WINDOW = 3


class TileConfig(NamedTuple):
    """A thread block's tile: the counts of pixel fragments per warp, channel tiles and pipeline stages."""

    fragments: int
    channel_tiles: int
    stages: int

    @property
    def pixel_count(self) -> int:
        return WARPS_PER_BLOCK * self.fragments * FRAGMENT_PIXELS

    def compute_shared_bytes(self, step_count: int) -> int:
        return (
            min(self.stages, step_count)
            * (self.pixel_count + self.channel_tiles * CHANNEL_TILE_SIZE)
            * STEP_TERMS
            * 2
        )

    def get_kernel_source(self, gather: GatherMode, activation_type: ActivationType) -> KernelSource:
        macros = {name.upper(): value for name, value in self._asdict().items()}
        return KernelSource.from_file(
            KERNEL_DIRECTORY / "convolution.cu",
            "convolve_pixels",
            GATHER=gather,
            ACTIVATION=activation_type,
            **macros,
        )


# Deep pipelines suit layers with fewer tiles than the GPU has multiprocessors. Shallow ones let several
# blocks share a multiprocessor.
TILE_CONFIGS = [
    *(TileConfig(1, 1, stages) for stages in (3, 4, 6, 10)),
    *(TileConfig(1, 2, stages) for stages in (3, 4, 7)),
    TileConfig(2, 1, 3),
    TileConfig(2, 2, 3),
]


class _ConvolutionAxis(Structure):
    _fields_ = declare_fields(
        size=c_int, stride=c_int, padding=c_int, dilation=c_int, input_dilation=FastDivisor
    )


class _ConvolutionArguments(Structure):
    _fields_ = declare_fields(
        layer=LayerArguments,
        **dict.fromkeys(("source", "residual", "weights", "bias", "first_channels"), c_void_p),
        rows=_ConvolutionAxis,
        columns=_ConvolutionAxis,
        **dict.fromkeys(("channels_per_tap", "taps_per_row", "tile_columns"), FastDivisor),
        **dict.fromkeys(("source_channel_count", "tap_count", "step_count"), c_int),
    )


class ConvolutionKernel:
    """The tensor-core kernel of a convolution layer.

    `tiles[dense]` is the tile in use, one of `candidate_tiles`. `signature` holds the properties that
    determine the fastest tile.
    """

    def __init__(self, layer: ConvolutionLayer, state: DeviceState) -> None:
        self._layer, self._device = layer, state.device
        source_channel_count = state.get_channel_count(layer.source)
        self._gather = _select_gather_mode(layer, source_channel_count)
        self._channel_tile_count = divide_round_up(layer.shape.channels, CHANNEL_TILE_SIZE)
        weight, first_channels = _pack_weights_by_channel_tile(layer, source_channel_count)
        weights = _to_stage_layout(weight.flatten(1))
        geometry = zip(
            layer.source.shape[2:],
            layer.stride,
            layer.padding,
            layer.dilation,
            layer.input_dilation,
            strict=True,
        )
        rows, columns = (
            _ConvolutionAxis(*axis, FastDivisor.from_value(input_dilation))
            for *axis, input_dilation in geometry
        )
        self._arguments = _ConvolutionArguments(
            source=state.get_state_address(layer.source),
            residual=state.get_state_address(layer.residual),
            weights=state.upload_constant(weights, torch.float16),
            bias=state.upload_constant(
                layer.bias, torch.float32, self._channel_tile_count * CHANNEL_TILE_SIZE
            ),
            first_channels=state.upload_constant(first_channels, torch.int32) if layer.groups > 1 else None,
            rows=rows,
            columns=columns,
            channels_per_tap=FastDivisor.from_value(weight.shape[-1]),
            taps_per_row=FastDivisor.from_value(layer.kernel_size[1]),
            source_channel_count=source_channel_count,
            tap_count=layer.window.tap_count,
            step_count=len(weights),
        )
        properties: Any = torch.cuda.get_device_properties(self._device)
        self._max_shared_bytes: int = properties.shared_memory_per_block_optin
        self.candidate_tiles = [tile for tile in TILE_CONFIGS if self._supports_tile(tile)]
        self.tiles = dict.fromkeys((False, True), self.candidate_tiles[0])
        self.signature = (
            layer.shape,
            layer.source.shape,
            weight.shape,
            bool(layer.residual),
            self.source.compute_digest(),
        )

    def _supports_tile(self, tile: TileConfig) -> bool:
        has_common_inputs = tile.channel_tiles == 1 or self._layer.groups == 1
        fits_shared_memory = tile.compute_shared_bytes(self._arguments.step_count) <= self._max_shared_bytes
        return self._channel_tile_count % tile.channel_tiles == 0 and has_common_inputs and fits_shared_memory

    @property
    def source(self) -> KernelSource:
        return self.get_tile_source(self.candidate_tiles[0])

    def get_tile_source(self, tile: TileConfig) -> KernelSource:
        return tile.get_kernel_source(self._gather, self._layer.activation.type)

    def launch(self, layer: LayerArguments, overlap: bool, tile: TileConfig | None = None) -> None:
        tile = tile or self.tiles[not layer.pixel_list]
        kernel = load_kernel(self.get_tile_source(tile), self._device)
        kernel.set_shared_memory_limit(self._max_shared_bytes)
        threads, shared_bytes = (
            WARPS_PER_BLOCK * WARP_SIZE,
            tile.compute_shared_bytes(self._arguments.step_count),
        )
        tile_columns = self._channel_tile_count // tile.channel_tiles
        tile_rows = min(
            divide_round_up(layer.pixel_count, tile.pixel_count),
            max(1, kernel.count_resident_blocks(threads, shared_bytes) // tile_columns),
        )
        self._arguments.layer, self._arguments.tile_columns = layer, FastDivisor.from_value(tile_columns)
        kernel.launch(
            tile_rows * tile_columns, threads, self._arguments, shared_bytes=shared_bytes, overlap=overlap
        )


def _select_gather_mode(layer: ConvolutionLayer, source_channel_count: int) -> GatherMode:
    if source_channel_count < CHUNK_CHANNELS:
        return GatherMode.NARROW_WINDOW
    if layer.input_dilation != (1, 1):
        return GatherMode.DILATED_INPUT_WINDOW
    return GatherMode.SAME_PIXEL if layer.window.is_identity else GatherMode.WINDOW


def _pack_weights_by_channel_tile(
    layer: ConvolutionLayer, source_channel_count: int
) -> tuple[Tensor, Tensor]:
    """Return weights `[output, row, column, channel]`, and the first input channel of each channel tile.

    The channel axis spans only the input channels that the output's channel tile reads.
    """
    weight = layer.weight.half().permute(0, 2, 3, 1)
    output_count, channels_per_group = len(weight), weight.shape[-1]
    group_starts = torch.arange(output_count) // (output_count // layer.groups) * channels_per_group
    first_channels = group_starts[::CHANNEL_TILE_SIZE] // CHUNK_CHANNELS * CHUNK_CHANNELS
    required_width = int(
        (
            group_starts
            + channels_per_group
            - first_channels.repeat_interleave(CHANNEL_TILE_SIZE)[:output_count]
        ).max()
    )
    width = min(source_channel_count, divide_round_up(required_width, CHUNK_CHANNELS) * CHUNK_CHANNELS)
    first_channels = first_channels.clamp(max=source_channel_count - width)
    channel_indices = (
        group_starts - first_channels.repeat_interleave(CHANNEL_TILE_SIZE)[:output_count]
    ).view(-1, 1, 1, 1) + torch.arange(channels_per_group)
    return weight.new_zeros(*weight.shape[:3], width).scatter_(
        3, channel_indices.expand_as(weight), weight
    ), first_channels


def _to_stage_layout(matrix: Tensor) -> Tensor:
    """Reorder `matrix` from `[output, term]` to the stage layout of `tile_product.cuh`.

    The result is `[step, channel tile, column, chunk, term]`.
    """
    matrix = F.pad(matrix, (0, -matrix.shape[1] % STEP_TERMS, 0, -len(matrix) % CHANNEL_TILE_SIZE))
    # A channel index is [tile half, lane, pair, element]; its column index has lane and pair swapped.
    by_column = matrix.view(-1, 2, 4, 4, 2, matrix.shape[1]).transpose(2, 3)
    stages = by_column.reshape(
        -1, CHANNEL_TILE_SIZE, matrix.shape[1] // STEP_TERMS, STEP_TERMS // CHUNK_CHANNELS, CHUNK_CHANNELS
    ).transpose(1, 2)
    column = torch.arange(CHANNEL_TILE_SIZE)[:, None]
    return stages[:, :, column, torch.arange(STEP_TERMS // CHUNK_CHANNELS) ^ column % 8].transpose(0, 1)
