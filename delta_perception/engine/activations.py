"""Activation functions that can be fused into a layer."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum

import torch
import torch.nn.functional as F
from torch import Tensor


class ActivationType(IntEnum):
    """The supported activation functions. The integer values must match `cuda/activation.cuh`."""

    CLAMP = 0
    LEAKY_RELU = 1
    SILU = 2
    SIGMOID = 3
    HARDSWISH = 4
    HARDSIGMOID = 5
    GELU = 6
    GELU_TANH = 7
    TANH = 8
    SOFTPLUS = 9


_IN_PLACE_FUNCTIONS: dict[ActivationType, Callable[[Tensor], Tensor]] = {
    ActivationType.SILU: lambda values: F.silu(values, inplace=True),
    ActivationType.SIGMOID: torch.sigmoid_,
    ActivationType.HARDSWISH: lambda values: F.hardswish(values, inplace=True),
    ActivationType.HARDSIGMOID: lambda values: F.hardsigmoid(values, inplace=True),
    ActivationType.GELU: torch.ops.aten.gelu_,
    ActivationType.GELU_TANH: lambda values: torch.ops.aten.gelu_(values, approximate="tanh"),
    ActivationType.TANH: torch.tanh_,
    ActivationType.SOFTPLUS: lambda values: values.copy_(F.softplus(values)),
}


@dataclass(frozen=True)
class Activation:
    """An activation function and its parameters. The default, an unbounded clamp, is the identity."""

    type: ActivationType = ActivationType.CLAMP
    min_value: float = -math.inf
    max_value: float = math.inf
    negative_slope: float = 0.0

    def __bool__(self) -> bool:
        return self != Activation()

    def __str__(self) -> str:
        if self.type == ActivationType.CLAMP and self.min_value == 0 and self.max_value in (6, math.inf):
            return "relu6" if self.max_value == 6 else "relu"
        return self.type.name.lower()

    def apply_in_place(self, values: Tensor) -> Tensor:
        if self.type == ActivationType.CLAMP:
            return values.clamp_(self.min_value, self.max_value) if self else values
        if self.type == ActivationType.LEAKY_RELU:
            return F.leaky_relu_(values, self.negative_slope)
        return _IN_PLACE_FUNCTIONS[self.type](values)
