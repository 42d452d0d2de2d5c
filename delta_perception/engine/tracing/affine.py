"""Recognises per-channel affine operations with constant coefficients."""

from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

ARITHMETIC_OPERATIONS = ("add", "sub", "rsub", "mul", "div", "neg")


class ChannelAffine(NamedTuple):
    """`source * scale + bias`, where `scale` and `bias` are `[channel]`."""

    source: fx.Node
    scale: Tensor
    bias: Tensor


def to_float64(constant: Any) -> Tensor:
    return torch.as_tensor(constant, dtype=torch.float64).to("cpu", copy=True)


def match_affine(
    node: fx.Node, name: str, arguments: SimpleNamespace, channel_axis: int = 1
) -> ChannelAffine | None:
    """Return `node`, the arithmetic operation `name`, as a per-channel affine map if possible, else None."""
    operands: list[Any] = [arguments.input, getattr(arguments, "other", 0)]
    is_variable = [isinstance(operand, fx.Node) for operand in operands]
    if sum(is_variable) != 1 or getattr(arguments, "rounding_mode", None):
        return None
    source, constant = operands if is_variable[0] else operands[::-1]
    shape = node.meta["val"].shape
    constant = to_float64(constant)
    sizes = (1,) * (len(shape) - constant.dim()) + tuple(constant.shape)
    if source.meta["val"].shape != shape or constant.numel() != sizes[channel_axis]:
        return None

    constant = constant.flatten().expand(shape[channel_axis])
    ones, zeros = torch.ones_like(constant), torch.zeros_like(constant)
    if name == "neg":
        return ChannelAffine(source, -ones, zeros)
    if name == "mul":
        return ChannelAffine(source, constant, zeros)
    if name == "div":
        return ChannelAffine(source, 1 / constant, zeros) if is_variable[0] else None
    source_factor, constant_factor = get_sum_factors(name, arguments)[:: 1 if is_variable[0] else -1]
    return ChannelAffine(source, ones * source_factor, constant * constant_factor)


def get_sum_factors(name: str, arguments: SimpleNamespace) -> tuple[float, float]:
    """Return the factors that the addition or subtraction `name` applies to its two operands."""
    alpha = arguments.alpha
    return {"add": (1, alpha), "sub": (1, -alpha), "rsub": (-alpha, 1)}[name]
