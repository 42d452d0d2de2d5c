"""Lowering rules for pointwise operations. Most are folded into the preceding layer."""

import math
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, fx

from delta_perception.engine.activations import Activation, ActivationType
from delta_perception.engine.layers import (
    CombineLayer,
    CombineTerm,
    ConvolutionLayer,
    EngineLayer,
    LayerShape,
)
from delta_perception.engine.tracing.affine import (
    ARITHMETIC_OPERATIONS,
    ChannelAffine,
    get_sum_factors,
    match_affine,
    to_float64,
)
from delta_perception.engine.tracing.builder import LoweringRule, NotSparseError, PlanBuilder, get_layer_shape
from delta_perception.engine.tracing.camera_input import PASS_THROUGH_OPERATIONS
from delta_perception.engine.tracing.graph import get_operation_name, get_step_name
from delta_perception.engine.windows import Window, WindowAxis

MAX_TERMS = CombineLayer.MAX_TERMS
_PARAMETERLESS_ACTIVATIONS = ("silu", "sigmoid", "hardswish", "hardsigmoid", "tanh")
_CLAMP_OPERATIONS = ("relu", "relu6", "hardtanh", "clamp", "clamp_min", "clamp_max", "clip")
_RESHAPE_OPERATIONS = ("view", "_unsafe_view", "reshape", "flatten", "squeeze")


def create_combine_layer(
    node: fx.Node, terms: list[CombineTerm], bias: Tensor | None = None, is_product: bool = False
) -> CombineLayer:
    shape = get_layer_shape(node)
    bias = torch.zeros(shape.channels, dtype=torch.float64) if bias is None else bias
    return CombineLayer(name=get_step_name(node), shape=shape, terms=terms, bias=bias, is_product=is_product)


def create_term(source: EngineLayer, shape: LayerShape, window: Window | None = None) -> CombineTerm:
    """Create a term of all channels of `source`, broadcast to `shape` unless `window` is given."""
    if source.shape.camera_count != shape.camera_count:
        raise NotSparseError("mixes cameras")
    window = window or Window(*map(WindowAxis.create_broadcast, source.shape[2:], shape[2:]))
    return CombineTerm(
        source, window, range(source.shape.channels), torch.ones(shape.channels, dtype=torch.float64)
    )


def _match_sum(
    builder: PlanBuilder, source: EngineLayer, shape: LayerShape, max_terms: int = MAX_TERMS
) -> tuple[list[CombineTerm], Tensor]:
    """Return terms and a bias whose sum is `source`.

    If `source` is itself a sum that can be folded, return its terms, so that it needs no state.
    """
    is_foldable = source.shape == shape and builder.can_fold_into(source)
    if (
        is_foldable
        and isinstance(source, CombineLayer)
        and not source.is_product
        and len(source.terms) <= max_terms
    ):
        return source.terms, source.bias
    return [create_term(source, shape)], torch.zeros(shape.channels, dtype=torch.float64)


def _scale_terms(terms: list[CombineTerm], scale: Tensor) -> list[CombineTerm]:
    return [replace(term, scale=term.scale * scale[term.output_slice]) for term in terms]


def _lower_affine(builder: PlanBuilder, node: fx.Node, affine: ChannelAffine) -> EngineLayer:
    source = builder.get_sparse_layer(affine.source)
    if isinstance(source, ConvolutionLayer) and not source.residual and builder.can_fold_into(source):
        source.weight = source.weight * affine.scale.view(-1, 1, 1, 1)
        source.bias = source.bias * affine.scale + affine.bias
        return source
    terms, bias = _match_sum(builder, source, source.shape)
    return create_combine_layer(node, _scale_terms(terms, affine.scale), bias * affine.scale + affine.bias)


def _lower_batch_norm(builder: PlanBuilder, node: fx.Node, arguments: SimpleNamespace) -> EngineLayer:
    constants = (arguments.weight, arguments.bias, arguments.running_mean, arguments.running_var)
    if getattr(arguments, "training", False) or any(isinstance(constant, fx.Node) for constant in constants):
        raise NotSparseError("uses the statistics of each frame")
    scale = (to_float64(arguments.running_var) + arguments.eps).rsqrt()
    scale *= 1 if arguments.weight is None else to_float64(arguments.weight)
    bias = (0 if arguments.bias is None else to_float64(arguments.bias)) - to_float64(
        arguments.running_mean
    ) * scale
    return _lower_affine(builder, node, ChannelAffine(arguments.input, scale, bias))


def _get_operand_layers(builder: PlanBuilder, node: fx.Node, values: list[Any]) -> list[EngineLayer]:
    if not any(map(builder.is_sparse, values)):
        raise NotSparseError("its inputs are dense")
    if any(
        isinstance(value, fx.Node) and value.meta["val"].dim() != node.meta["val"].dim() for value in values
    ):
        raise NotSparseError("broadcasts across axes")
    return [builder.get_or_create_layer(value) for value in values]


def _lower_arithmetic(builder: PlanBuilder, node: fx.Node, arguments: SimpleNamespace) -> EngineLayer:
    name, shape = get_operation_name(node), get_layer_shape(node)
    if affine := match_affine(node, name, arguments):
        return _lower_affine(builder, node, affine)
    if name == "div":
        raise NotSparseError("the divisor is not a constant for each channel")
    operands = _get_operand_layers(builder, node, [arguments.input, arguments.other])
    if name == "mul":
        return create_combine_layer(
            node, [create_term(operand, shape) for operand in operands], is_product=True
        )

    factors = get_sum_factors(name, arguments)
    if factors == (1, 1) and operands[0].shape == operands[1].shape:
        # The sum is recomputed wherever either operand changed, so it is fused into the cheaper convolution.
        by_cost = sorted(operands, key=lambda operand: operand.count_multiplications())
        for convolution, residual in (by_cost, by_cost[::-1]):
            if (
                isinstance(convolution, ConvolutionLayer)
                and not convolution.residual
                and builder.can_fold_into(convolution)
            ):
                convolution.residual = residual
                return convolution
    sum_layer = create_combine_layer(node, [])
    for operand, factor in zip(operands, factors, strict=True):
        terms, bias = _match_sum(builder, operand, shape, max_terms=MAX_TERMS // 2)
        sum_layer.terms += _scale_terms(terms, torch.full_like(bias, factor))
        sum_layer.bias += bias * factor
    return sum_layer


def _lower_concatenation(builder: PlanBuilder, node: fx.Node, arguments: SimpleNamespace) -> EngineLayer:
    if arguments.dim % node.meta["val"].dim() != 1:
        raise NotSparseError("not along the channels")
    operands = _get_operand_layers(builder, node, arguments.tensors)
    if len(operands) > MAX_TERMS:
        raise NotSparseError(f"more than {MAX_TERMS} operands")
    offset_terms: list[CombineTerm] = []
    biases: list[Tensor] = []
    for operand in operands:
        terms, bias = _match_sum(builder, operand, operand.shape, max_terms=MAX_TERMS // len(operands))
        offset_terms += [
            replace(term, output_offset=term.output_offset + sum(map(len, biases))) for term in terms
        ]
        biases.append(bias)
    return create_combine_layer(node, offset_terms, torch.cat(biases))


def _parse_activation(name: str, arguments: SimpleNamespace) -> Activation:
    if name in _PARAMETERLESS_ACTIVATIONS:
        return Activation(ActivationType[name.upper()])
    if name == "softplus":
        if arguments.beta != 1 or arguments.threshold < 20:
            raise NotSparseError("its beta or threshold is not the default")
        return Activation(ActivationType.SOFTPLUS)
    if name == "gelu":
        return Activation(
            ActivationType.GELU_TANH if arguments.approximate == "tanh" else ActivationType.GELU
        )
    if name == "leaky_relu":
        return Activation(ActivationType.LEAKY_RELU, negative_slope=arguments.negative_slope)
    if name in ("relu", "relu6"):
        return Activation(min_value=0, max_value=6 if name == "relu6" else math.inf)
    min_value, max_value = (
        getattr(arguments, f"{bound}_val", getattr(arguments, bound, None)) for bound in ("min", "max")
    )
    if any(isinstance(limit, Tensor | fx.Node) for limit in (min_value, max_value)):
        raise NotSparseError("its limits are tensors")
    return Activation(
        min_value=-math.inf if min_value is None else min_value,
        max_value=math.inf if max_value is None else max_value,
    )


def _lower_activation(builder: PlanBuilder, node: fx.Node, arguments: SimpleNamespace) -> EngineLayer:
    source = builder.get_sparse_layer(arguments.input)
    activation = _parse_activation(get_operation_name(node), arguments)
    layer = (
        source
        if builder.can_fold_into(source)
        else create_combine_layer(node, [create_term(source, source.shape)])
    )
    layer.activation = activation
    return layer


def _lower_pass_through(builder: PlanBuilder, node: fx.Node, arguments: SimpleNamespace) -> EngineLayer:
    source = builder.get_sparse_layer(arguments.input)
    if source.shape != get_layer_shape(node) or getattr(arguments, "train", False):
        raise NotSparseError("moves values between pixels")
    if (
        get_operation_name(node) in _RESHAPE_OPERATIONS
        and node.meta["val"].dtype != arguments.input.meta["val"].dtype
    ):
        raise NotSparseError("reinterprets the bits as another dtype")
    if node.meta["val"].device != arguments.input.meta["val"].device:
        raise NotSparseError("moves to another device")
    return source


def _lower_expand(builder: PlanBuilder, node: fx.Node, arguments: SimpleNamespace) -> EngineLayer:
    (source,) = _get_operand_layers(builder, node, [arguments.input])
    return create_combine_layer(node, [create_term(source, get_layer_shape(node))])


def _create_crop_layer(node: fx.Node, source: EngineLayer, axis: int, indices: range) -> EngineLayer:
    if axis == 0 or (axis == 1 and indices.step != 1):
        raise NotSparseError("selects cameras or non-contiguous channels")
    if axis == 1:
        return create_combine_layer(
            node, [replace(create_term(source, get_layer_shape(node)), source_channels=indices)]
        )
    axes = [WindowAxis.create_identity(size) for size in source.shape[2:]]
    axes[axis - 2] = WindowAxis.create_sliding(
        source.shape[axis], len(indices), 1, indices.step, -indices.start, 1
    )
    return create_combine_layer(node, [create_term(source, get_layer_shape(node), Window(*axes))])


def _lower_slice(builder: PlanBuilder, node: fx.Node, arguments: SimpleNamespace) -> EngineLayer:
    source = builder.get_sparse_layer(arguments.input)
    if source.shape == get_layer_shape(node):
        return source
    axis = arguments.dim % node.meta["val"].dim()
    return _create_crop_layer(
        node, source, axis, range(source.shape[axis])[arguments.start : arguments.end : arguments.step]
    )


def _lower_getitem(builder: PlanBuilder, node: fx.Node, _: SimpleNamespace) -> EngineLayer:
    """Lower the selection of one result of a multi-output operation."""
    parent: Any = node.args[0]
    index: Any = node.args[1]
    name = get_operation_name(parent)
    if index == 0 and name in builder.rules:
        return builder.rules[name](builder, node, builder.graph.bind_arguments(parent))
    if name not in ("chunk", "split", "split_with_sizes"):
        raise NotSparseError("its input is dense")
    arguments = builder.graph.bind_arguments(parent)
    axis = arguments.dim % node.meta["val"].dim()
    sizes = [chunk.shape[axis] for chunk in parent.meta["val"]]
    start = sum(sizes[:index])
    return _create_crop_layer(
        node, builder.get_sparse_layer(arguments.input), axis, range(start, start + sizes[index])
    )


RULES: dict[str, LoweringRule] = {
    **dict.fromkeys(ARITHMETIC_OPERATIONS, _lower_arithmetic),
    **dict.fromkeys(
        (*_PARAMETERLESS_ACTIVATIONS, *_CLAMP_OPERATIONS, "gelu", "leaky_relu", "softplus"), _lower_activation
    ),
    **dict.fromkeys((*PASS_THROUGH_OPERATIONS, *_RESHAPE_OPERATIONS), _lower_pass_through),
    **dict.fromkeys(("cat", "concat", "concatenate"), _lower_concatenation),
    **dict.fromkeys(("expand", "expand_as"), _lower_expand),
    **dict.fromkeys(("batch_norm", "_native_batch_norm_legit_no_training"), _lower_batch_norm),
    "getitem": _lower_getitem,
    "slice": _lower_slice,
}
