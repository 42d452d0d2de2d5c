"""Launches `resample.cu` and `combine.cu`."""

from ctypes import Structure, c_int, c_void_p
from enum import IntEnum

import torch
import torch.nn.functional as F
from torch import Tensor

from delta_perception.cuda import KernelSource, load_kernel
from delta_perception.engine.cuda.arguments import (
    CHANNEL_TILE_SIZE,
    CHUNK_CHANNELS,
    KERNEL_DIRECTORY,
    FastDivisor,
    LayerArguments,
    declare_fields,
    divide_round_up,
)
from delta_perception.engine.cuda.state import DeviceState, get_image_view
from delta_perception.engine.layers import (
    CombineLayer,
    CombineTerm,
    ConvolutionLayer,
    DenseInputLayer,
    EngineLayer,
    ResampleLayer,
)
from delta_perception.engine.windows import Window

THREADS_PER_BLOCK = 256


class ReductionType(IntEnum):
    MAXIMUM = 0
    WEIGHTED_SUM = 1
    DEPTHWISE = 2


class _AxisTaps(Structure):
    _fields_ = declare_fields(coordinates=c_void_p, weights=c_void_p, source_size=c_int)


class _ResampleArguments(Structure):
    _fields_ = declare_fields(
        layer=LayerArguments,
        channel_tiles=FastDivisor,
        source=c_void_p,
        rows=_AxisTaps,
        columns=_AxisTaps,
        weights=c_void_p,
        bias=c_void_p,
        residual=c_void_p,
    )


class _TermArguments(Structure):
    _fields_ = declare_fields(
        **dict.fromkeys(("source", "rows", "columns", "scale"), c_void_p),
        **dict.fromkeys(
            ("height", "width", "channel_count", "output_start", "output_end", "source_start", "source_step"),
            c_int,
        ),
    )


class _CombineArguments(Structure):
    _fields_ = declare_fields(
        layer=LayerArguments,
        channel_tiles=FastDivisor,
        bias=c_void_p,
        terms=_TermArguments * CombineLayer.MAX_TERMS,
    )


class ChunkKernel:
    """The kernel of a layer that computes one chunk of channels per thread, without tensor cores."""

    def __init__(
        self,
        layer: EngineLayer,
        state: DeviceState,
        file_name: str,
        name: str,
        arguments: Structure,
        **macros: int,
    ) -> None:
        channel_count = state.get_channel_count(layer)
        lanes = 1 << (min(channel_count, CHANNEL_TILE_SIZE) // CHUNK_CHANNELS - 1).bit_length()
        self.source = KernelSource.from_file(
            KERNEL_DIRECTORY / file_name, name, LANES=lanes, ACTIVATION=layer.activation.type, **macros
        )
        self._device = state.device
        self._arguments = arguments
        arguments.channel_tiles = FastDivisor.from_value(divide_round_up(channel_count, CHANNEL_TILE_SIZE))
        self._max_block_count = divide_round_up(
            layer.shape.pixel_count * arguments.channel_tiles.value * lanes, THREADS_PER_BLOCK
        )

    def launch(self, layer: LayerArguments, overlap: bool) -> None:
        kernel = load_kernel(self.source, self._device)
        self._arguments.layer = layer
        block_count = min(self._max_block_count, kernel.count_resident_blocks(THREADS_PER_BLOCK))
        kernel.launch(block_count, THREADS_PER_BLOCK, self._arguments, overlap=overlap)


def create_resample_kernel(layer: ResampleLayer | ConvolutionLayer, state: DeviceState) -> ChunkKernel:
    """Create the kernel for a pooling or resizing layer, or a depthwise convolution."""
    taps = [
        _AxisTaps(state.upload_constant(axis.taps, torch.int32), None, axis.source_size)
        for axis in layer.window.axes
    ]
    arguments = _ResampleArguments(
        source=state.get_state_address(layer.source), rows=taps[0], columns=taps[1]
    )
    if isinstance(layer, ConvolutionLayer):
        reduction = ReductionType.DEPTHWISE
        arguments.weights = state.upload_constant(
            layer.weight.flatten(1).T, torch.float16, state.get_channel_count(layer)
        )
        arguments.bias = state.upload_constant(layer.bias, torch.float32, state.get_channel_count(layer))
        arguments.residual = state.get_state_address(layer.residual)
    elif layer.weights:
        reduction = ReductionType.WEIGHTED_SUM
        arguments.rows.weights, arguments.columns.weights = (
            state.upload_constant(weights, torch.float32) for weights in layer.weights
        )
    else:
        reduction = ReductionType.MAXIMUM
    rows, columns = (axis.tap_count for axis in layer.window.axes)
    return ChunkKernel(
        layer,
        state,
        "resample.cu",
        "resample_window",
        arguments,
        REDUCTION=reduction,
        ROW_TAPS=rows,
        COLUMN_TAPS=columns,
    )


def create_combine_kernel(layer: CombineLayer, state: DeviceState) -> ChunkKernel:
    terms = [_build_term_arguments(term, state.rows[term.source], layer, state) for term in layer.terms]
    return _create_kernel_from_terms(layer, state, terms, layer.bias, layer.is_product)


def create_dense_input_kernel(layer: DenseInputLayer, state: DeviceState) -> tuple[ChunkKernel, Tensor]:
    """Return the kernel, and the staging tensor `[camera, channel, row, column]` that it reads."""
    staging, channels = torch.zeros_like(state.rows[layer]), layer.shape.channels
    identity_term = CombineTerm(
        layer, Window.create_identity(*layer.shape[2:]), range(channels), torch.ones(channels)
    )
    terms = [_build_term_arguments(identity_term, staging, layer, state)]
    return _create_kernel_from_terms(
        layer, state, terms, torch.zeros(channels), is_product=False
    ), get_image_view(staging, layer)


def _create_kernel_from_terms(
    layer: EngineLayer, state: DeviceState, terms: list[_TermArguments], bias: Tensor, is_product: bool
) -> ChunkKernel:
    arguments = _CombineArguments(
        bias=state.upload_constant(bias, torch.float32, state.get_channel_count(layer)), terms=tuple(terms)
    )
    return ChunkKernel(
        layer, state, "combine.cu", "combine_terms", arguments, TERMS=len(terms), IS_PRODUCT=is_product
    )


def _build_term_arguments(
    term: CombineTerm, source: Tensor, layer: EngineLayer, state: DeviceState
) -> _TermArguments:
    window = term.window
    return _TermArguments(
        source.data_ptr(),
        *(
            None if window.is_identity else state.upload_constant(axis.taps, torch.int32)
            for axis in window.axes
        ),
        state.upload_constant(
            F.pad(term.scale, (term.output_offset, 0)), torch.float32, state.get_channel_count(layer)
        ),
        *term.source.shape[2:],
        source.shape[1],
        term.output_slice.start,
        term.output_slice.stop,
        term.source_channels.start,
        len(term.source_channels) == len(term.scale),
    )
