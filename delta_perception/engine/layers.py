"""The sparse layers. The state of each is one tensor: the output that it last propagated.

A layer recomputes the pixels whose window contains a changed source pixel, then stores and flags those that
changed by more than its threshold. Constants are float64 on the CPU; each runner converts dtype and layout.
"""

from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from torch import Tensor, fx

from delta_perception.engine.activations import Activation
from delta_perception.engine.windows import Window, WindowAxis


class LayerShape(NamedTuple):
    camera_count: int
    channels: int
    height: int
    width: int

    @property
    def pixel_count(self) -> int:
        return self.camera_count * self.height * self.width

    @property
    def mask_shape(self) -> tuple[int, int, int]:
        return self.camera_count, self.height, self.width


class LayerInput(NamedTuple):
    """A source layer, and the window through which it is read."""

    source: "EngineLayer"
    window: Window


@dataclass(eq=False, kw_only=True, repr=False)
class EngineLayer:
    """Base class of the sparse layers. `name` is the layer's key in `Thresholds.layers`."""

    name: str
    shape: LayerShape
    activation: Activation = field(default_factory=Activation)

    def get_inputs(self) -> list[LayerInput]:
        return []

    def count_multiplications(self) -> int:
        """Return the number of multiplications per output pixel."""
        return 0

    def describe_operation(self) -> str:
        """Return a short description for the printed plan."""
        raise NotImplementedError


@dataclass(eq=False, kw_only=True, repr=False)
class CameraInputLayer(EngineLayer):
    """The layer of an input image, with the value `input.permute(axis_order) * scale + bias`.

    Its state is updated only around the pixels that differ from the stored image.
    """

    MAX_CHANNELS = 4

    node: fx.Node
    axis_order: tuple[int, ...]
    scale: Tensor
    bias: Tensor

    def describe_operation(self) -> str:
        return "find changes in the image"


@dataclass(eq=False, kw_only=True, repr=False)
class DenseInputLayer(EngineLayer):
    """The input layer for a tensor that torch computed densely. Only the changed pixels are stored."""

    node: fx.Node

    def describe_operation(self) -> str:
        return "find changes"


@dataclass(eq=False, kw_only=True, repr=False)
class ConvolutionLayer(EngineLayer):
    """A convolution. `weight` is `[output, input within the group, row, column]`; `padding` is (top, left).

    A transposed convolution is a regular one over a source whose pixels are `input_dilation` apart.
    """

    source: EngineLayer
    weight: Tensor
    bias: Tensor
    stride: tuple[int, int] = (1, 1)
    padding: tuple[int, int] = (0, 0)
    dilation: tuple[int, int] = (1, 1)
    input_dilation: tuple[int, int] = (1, 1)
    groups: int = 1
    residual: EngineLayer | None = None

    @property
    def kernel_size(self) -> tuple[int, int]:
        return self.weight.shape[2], self.weight.shape[3]

    @property
    def is_depthwise(self) -> bool:
        return 1 < self.groups == self.shape.channels == self.source.shape.channels

    @cached_property
    def window(self) -> Window:
        geometry = (self.kernel_size, self.stride, self.padding, self.dilation, self.input_dilation)
        per_axis = zip(self.source.shape[2:], self.shape[2:], *geometry, strict=True)
        return Window(*(WindowAxis.create_sliding(*axis) for axis in per_axis))

    def get_inputs(self) -> list[LayerInput]:
        residual = (
            [LayerInput(self.residual, Window.create_identity(*self.shape[2:]))] if self.residual else []
        )
        return [LayerInput(self.source, self.window), *residual]

    def count_multiplications(self) -> int:
        return self.weight.numel()

    def describe_operation(self) -> str:
        description = "depthwise " if self.is_depthwise else "grouped " if self.groups > 1 else ""
        description += "transposed convolution" if self.input_dilation != (1, 1) else "convolution"
        description += " + residual" if self.residual else ""
        return f"{self.kernel_size[0]}x{self.kernel_size[1]} {description}"


@dataclass(eq=False, kw_only=True, repr=False)
class ResampleLayer(EngineLayer):
    """The sum over a window weighted by `weights[axis][output, tap]`, or its maximum if `weights` is None."""

    source: EngineLayer
    window: Window
    weights: tuple[Tensor, Tensor] | None

    def get_inputs(self) -> list[LayerInput]:
        return [LayerInput(self.source, self.window)]

    def count_multiplications(self) -> int:
        return self.window.tap_count * self.shape.channels

    def describe_operation(self) -> str:
        description = "weighted sum" if self.weights else "maximum"
        return f"{self.window.rows.tap_count}x{self.window.columns.tap_count} {description}"


@dataclass(frozen=True, eq=False)
class CombineTerm:
    """One operand of a CombineLayer: the `source_channels` of a source pixel, multiplied by `scale`.

    Its first output channel is `output_offset`. A single source channel is broadcast to the length of
    `scale`.
    """

    source: EngineLayer
    window: Window
    source_channels: range
    scale: Tensor
    output_offset: int = 0

    @property
    def output_slice(self) -> slice:
        return slice(self.output_offset, self.output_offset + len(self.scale))


@dataclass(eq=False, kw_only=True, repr=False)
class CombineLayer(EngineLayer):
    """A sum or product of terms, plus a bias: adding, gating, concatenating, cropping, nearest upsampling."""

    MAX_TERMS = 16

    terms: list[CombineTerm]
    bias: Tensor
    is_product: bool = False

    def get_inputs(self) -> list[LayerInput]:
        return [LayerInput(term.source, term.window) for term in self.terms]

    def count_multiplications(self) -> int:
        return sum(len(term.scale) for term in self.terms)

    def describe_operation(self) -> str:
        if len(self.terms) == 1:
            return "copy"
        is_concatenation = self.count_multiplications() == self.shape.channels
        description = "product" if self.is_product else "concatenation" if is_concatenation else "sum"
        return f"{description} of {len(self.terms)}"
