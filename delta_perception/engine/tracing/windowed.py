"""Lowering rules for operations that read a window of pixels: convolution, pooling, resizing and padding."""

import math
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, fx

from delta_perception.engine.layers import ConvolutionLayer, EngineLayer, ResampleLayer
from delta_perception.engine.tracing.affine import to_float64
from delta_perception.engine.tracing.builder import LoweringRule, NotSparseError, PlanBuilder, get_layer_shape
from delta_perception.engine.tracing.graph import get_operation_name, get_step_name
from delta_perception.engine.tracing.pointwise import create_combine_layer, create_term
from delta_perception.engine.windows import PADDING, Window, WindowAxis

POOLING_BLOCK_SIZE = 8  # side of the blocks of global pooling, so a small change recomputes only a few
RESIZE_PROBE_CHANNELS = 4  # torch selects the same resize kernel for this many channels or more
_RESIZE_MODES = {
    "upsample_bilinear2d": "bilinear",
    "upsample_bicubic2d": "bicubic",
}


def _to_pair(value: int | Sequence[int]) -> tuple[int, int]:
    values = [value] if isinstance(value, int) else value
    return values[0], values[-1]


def _get_image_layer(builder: PlanBuilder, value: Any) -> EngineLayer:
    if isinstance(value, fx.Node) and value.meta["val"].dim() != 4:
        raise NotSparseError("not a batch of images")
    return builder.get_or_create_layer(value)


def _get_weight_and_bias(node: fx.Node, arguments: SimpleNamespace) -> tuple[Tensor, Tensor]:
    if isinstance(arguments.weight, fx.Node) or isinstance(arguments.bias, fx.Node):
        raise NotSparseError("its weights depend on the input")
    bias = torch.zeros(get_layer_shape(node).channels) if arguments.bias is None else arguments.bias
    return to_float64(arguments.weight), to_float64(bias)


def _lower_convolution(builder: PlanBuilder, node: fx.Node, arguments: SimpleNamespace) -> EngineLayer:
    weight, bias = _get_weight_and_bias(node, arguments)
    source = _get_image_layer(builder, arguments.input)
    stride, dilation, groups = _to_pair(arguments.stride), _to_pair(arguments.dilation), arguments.groups
    span = [(size - 1) * step for size, step in zip(weight.shape[2:], dilation, strict=True)]
    if isinstance(arguments.padding, str):
        padding = _to_pair([extent // 2 for extent in span] if arguments.padding == "same" else 0)
    else:
        padding = _to_pair(arguments.padding)
    input_dilation = (1, 1)
    if get_operation_name(node) == "conv_transpose2d" or getattr(arguments, "transposed", False):
        weight = weight.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1).flip(2, 3)
        stride, input_dilation, padding = input_dilation, stride, (span[0] - padding[0], span[1] - padding[1])
    return ConvolutionLayer(
        name=get_step_name(node),
        shape=get_layer_shape(node),
        source=source,
        weight=weight,
        bias=bias,
        stride=stride,
        padding=padding,
        dilation=dilation,
        input_dilation=input_dilation,
        groups=groups,
    )


def _lower_linear(builder: PlanBuilder, node: fx.Node, arguments: SimpleNamespace) -> EngineLayer:
    if node.meta["val"].dim() != 2:
        raise NotSparseError("mixes the pixels of a row")
    source = builder.get_sparse_layer(arguments.input)
    weight, bias = _get_weight_and_bias(node, arguments)
    weight = weight[..., None, None]
    return ConvolutionLayer(
        name=get_step_name(node), shape=get_layer_shape(node), source=source, weight=weight, bias=bias
    )


def _lower_max_pool(builder: PlanBuilder, node: fx.Node, arguments: SimpleNamespace) -> EngineLayer:
    source, shape = _get_image_layer(builder, arguments.input), get_layer_shape(node)
    stride = arguments.stride or arguments.kernel_size
    geometry = map(_to_pair, (arguments.kernel_size, stride, arguments.padding, arguments.dilation))
    axes = [
        WindowAxis.create_sliding(*axis) for axis in zip(source.shape[2:], shape[2:], *geometry, strict=True)
    ]
    window = Window(*(axis.replace_padding() for axis in axes))
    return ResampleLayer(name=get_step_name(node), shape=shape, source=source, window=window, weights=None)


def _create_global_pool(
    builder: PlanBuilder, node: fx.Node, source: EngineLayer, is_maximum: bool
) -> EngineLayer:
    height, width = source.shape[2:]
    pixels_per_block = 1
    while True:
        axes = []
        for size in source.shape[2:]:
            block = min(size, POOLING_BLOCK_SIZE)
            axes.append(WindowAxis.create_sliding(size, math.ceil(size / block), block, block, 0, 1))
        window = Window(*(axis.replace_padding() for axis in axes))
        shape = source.shape._replace(height=window.rows.size, width=window.columns.size)
        rows, columns = (to_float64(axis.taps != PADDING) / axis.tap_count for axis in axes)
        pixels_per_block *= window.tap_count
        is_last = shape[2:] == (1, 1)
        if is_last:  # blocks at the edges counted their missing pixels as zeros
            rows *= pixels_per_block / (height * width)
        weights = None if is_maximum else (rows, columns)
        source = ResampleLayer(
            name=get_step_name(node), shape=shape, source=source, window=window, weights=weights
        )
        if is_last:
            return source
        builder.add_layer(source)


def _lower_reduction(builder: PlanBuilder, node: fx.Node, arguments: SimpleNamespace) -> EngineLayer:
    if sorted(axis % 4 for axis in getattr(arguments, "dim", None) or []) != [2, 3]:
        raise NotSparseError("not over rows and columns")
    return _create_global_pool(
        builder, node, _get_image_layer(builder, arguments.input), get_operation_name(node) == "amax"
    )


def _lower_adaptive_max_pool(builder: PlanBuilder, node: fx.Node, arguments: SimpleNamespace) -> EngineLayer:
    source = _get_image_layer(builder, arguments.input)
    if get_layer_shape(node)[2:] == (1, 1):
        return _create_global_pool(builder, node, source, is_maximum=True)
    layer = _lower_adaptive_average_pool(builder, node, arguments)
    if isinstance(layer, ResampleLayer):
        layer.weights = None
    return layer


def _create_separable_layer(
    node: fx.Node,
    source: EngineLayer,
    apply_to_rows: Callable[[Tensor, int], Tensor],
    strides: Sequence[float] | None = None,
) -> EngineLayer:
    """Create the layer of a separable linear operation, probing each axis with an identity matrix.

    `apply_to_rows(image, axis)` applies the operation along `axis` to the rows of a one-column image.
    """
    shape = get_layer_shape(node)
    dtype = torch.promote_types(node.meta["val"].dtype, torch.float32)
    axes, weights = [], []
    for index, size in enumerate(source.shape[2:]):
        matrix = apply_to_rows(torch.eye(size, dtype=dtype)[None, :, :, None], index)[0, :, :, 0].T.numpy()
        taps = np.argsort(matrix == 0, axis=1, kind="stable")[:, : max(1, (matrix != 0).sum(axis=1).max())]
        weight = np.take_along_axis(matrix, taps, axis=1)
        stride = strides[index] if strides else size / len(matrix)
        axes.append(WindowAxis(np.where(weight != 0, taps, PADDING), size, stride))
        weights.append(to_float64(weight))
    if all(weight.shape[1] == 1 and ((weight == 0) | (weight == 1)).all() for weight in weights):
        return create_combine_layer(node, [create_term(source, shape, Window(*axes))])
    window = Window(*(axis.replace_padding() for axis in axes))
    row_weights, column_weights = weights
    return ResampleLayer(
        name=get_step_name(node),
        shape=shape,
        source=source,
        window=window,
        weights=(row_weights, column_weights),
    )


def _lower_average_pool(builder: PlanBuilder, node: fx.Node, arguments: SimpleNamespace) -> EngineLayer:
    source = _get_image_layer(builder, arguments.input)
    kernel, padding = _to_pair(arguments.kernel_size), _to_pair(arguments.padding)
    stride = _to_pair(arguments.stride or kernel)
    divisors = (arguments.divisor_override, 1) if arguments.divisor_override else (None, None)

    def pool_axis(image: Tensor, axis: int) -> Tensor:
        geometry = (kernel[axis], 1), (stride[axis], 1), (padding[axis], 0)
        return F.avg_pool2d(
            image, *geometry, arguments.ceil_mode, arguments.count_include_pad, divisors[axis]
        )

    return _create_separable_layer(node, source, pool_axis, stride)


def _lower_adaptive_average_pool(
    builder: PlanBuilder, node: fx.Node, arguments: SimpleNamespace
) -> EngineLayer:
    source, size = _get_image_layer(builder, arguments.input), get_layer_shape(node)[2:]
    if size == (1, 1):
        return _create_global_pool(builder, node, source, is_maximum=False)
    return _create_separable_layer(
        node, source, lambda image, axis: F.adaptive_avg_pool2d(image, (size[axis], 1))
    )


def _probe_nearest_window(node: fx.Node, arguments: SimpleNamespace, device: torch.device) -> Window:
    """Return the window of a nearest-neighbour resize, found by resizing an image of coordinates.

    The image has the traced memory format, since torch's kernels for each format round differently.
    """
    traced = arguments.input.meta["val"]
    dtype = torch.promote_types(traced.dtype, torch.float32)
    memory_format = torch.contiguous_format if traced.is_contiguous() else torch.channels_last
    shape = (1, min(traced.shape[1], RESIZE_PROBE_CHANNELS), *traced.shape[2:])
    axes = []
    for index, size in enumerate(shape[2:]):
        coordinates = torch.arange(size, dtype=dtype, device=device).view((-1, 1)[:: 1 - 2 * index])
        image = coordinates.expand(shape).clone(memory_format=memory_format)
        resized = node.target(image, arguments.output_size, arguments.scale_factors)[0, 0]  # type: ignore[operator]
        taps = resized.select(1 - index, 0).long().cpu().numpy()
        axes.append(WindowAxis(taps[:, None], size, size / len(taps)))
    return Window(*axes)


def _lower_resize(builder: PlanBuilder, node: fx.Node, arguments: SimpleNamespace) -> EngineLayer:
    source, size = _get_image_layer(builder, arguments.input), get_layer_shape(node)[2:]
    if not hasattr(arguments, "scale_factors"):
        raise NotSparseError("called without `interpolate`")
    factors = arguments.scale_factors
    if "nearest" in get_operation_name(node):
        window = _probe_nearest_window(node, arguments, builder.graph.device)
        return create_combine_layer(node, [create_term(source, get_layer_shape(node), window)])

    def resize_axis(image: Tensor, axis: int) -> Tensor:
        return F.interpolate(
            image,
            size=None if factors else (size[axis], 1),
            scale_factor=(factors[axis], 1.0) if factors else None,
            mode=_RESIZE_MODES[get_operation_name(node)],
            align_corners=arguments.align_corners,
        )

    return _create_separable_layer(node, source, resize_axis)


def _lower_padding(builder: PlanBuilder, node: fx.Node, arguments: SimpleNamespace) -> EngineLayer:
    mode = getattr(arguments, "mode", "constant")
    if arguments.value or any(arguments.pad[4:]) or mode == "circular":
        raise NotSparseError("pads with something other than zeros or nearby pixels")
    source = _get_image_layer(builder, arguments.input)
    left, right, top, bottom = (*arguments.pad, 0, 0)[:4]
    axis_paddings = ((0, 0, top, bottom), (0, 0, left, right))
    return _create_separable_layer(
        node, source, lambda image, axis: F.pad(image, axis_paddings[axis], mode), (1, 1)
    )


RULES: dict[str, LoweringRule] = {
    **dict.fromkeys(("conv2d", "conv_transpose2d", "convolution"), _lower_convolution),
    **dict.fromkeys(("upsample_nearest2d", "_upsample_nearest_exact2d", *_RESIZE_MODES), _lower_resize),
    **dict.fromkeys(("mean", "amax"), _lower_reduction),
    **dict.fromkeys(("pad", "constant_pad_nd"), _lower_padding),
    "adaptive_avg_pool2d": _lower_adaptive_average_pool,
    "adaptive_max_pool2d": _lower_adaptive_max_pool,
    "avg_pool2d": _lower_average_pool,
    "linear": _lower_linear,
    "max_pool2d": _lower_max_pool,
}
