"""The arithmetic of each layer type before its activation, for selected pixels or for the full image."""

from collections.abc import Mapping
from typing import Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from delta_perception.engine.cpu.gathering import WindowGather
from delta_perception.engine.cpu.state import CpuLayerState, PixelIndices
from delta_perception.engine.layers import CombineLayer, ConvolutionLayer, EngineLayer, ResampleLayer


class LayerOperation(Protocol):
    def compute_pixels(self, pixels: PixelIndices) -> Tensor:
        """Return the pre-activation values of `pixels`, `[pixel, channel]`."""

    def compute_dense(self) -> Tensor:
        """Return the pre-activation values of all pixels, `[camera, channel, row, column]`."""


def create_operation(layer: EngineLayer, states: Mapping[EngineLayer, CpuLayerState]) -> LayerOperation:
    if isinstance(layer, ConvolutionLayer):
        return _CpuConvolution(layer, states)
    if isinstance(layer, ResampleLayer):
        return _CpuResample(layer, states)
    assert isinstance(layer, CombineLayer)
    return _CpuCombine(layer, states)


class _CpuConvolution:
    def __init__(self, layer: ConvolutionLayer, states: Mapping[EngineLayer, CpuLayerState]) -> None:
        self._layer = layer
        self._source = states[layer.source]
        self._gather = WindowGather(self._source, layer.window)
        self._residual = states[layer.residual] if layer.residual else None
        dtype = self._source.rows.dtype
        self._weight = layer.weight.to(dtype).contiguous(memory_format=torch.channels_last)
        self._bias = layer.bias.to(dtype)
        # [group, output, tap, input], sharing the weight's memory
        self._tap_weights = self._weight.permute(0, 2, 3, 1).flatten(1, 2).unflatten(0, (layer.groups, -1))
        if layer.is_depthwise:
            self._tap_weights = self._tap_weights[:, 0, :, 0].T.contiguous()

    def compute_pixels(self, pixels: PixelIndices) -> Tensor:
        layer = self._layer
        taps = self._gather(pixels)
        if layer.groups == 1:
            values = F.linear(taps.flatten(1), self._tap_weights[0].flatten(1), self._bias)
        elif layer.is_depthwise:
            values = taps.mul_(self._tap_weights).sum(dim=1).add_(self._bias)
        else:
            grouped_taps = taps.unflatten(2, (layer.groups, -1))
            values = torch.einsum("ptgi,goti->pgo", grouped_taps, self._tap_weights).flatten(1) + self._bias
        if self._residual:
            values += self._residual.rows.index_select(0, torch.from_numpy(pixels))
        return values

    def compute_dense(self) -> Tensor:
        layer, source = self._layer, self._source.image
        if layer.input_dilation != (1, 1):
            values = self._compute_dense_transposed()
        elif all(map(self._has_symmetric_padding, (0, 1))):
            values = F.conv2d(
                source, self._weight, self._bias, layer.stride, layer.padding, layer.dilation, layer.groups
            )
        else:
            top, left = layer.padding
            source = F.pad(source, (left, self._compute_end_padding(1), top, self._compute_end_padding(0)))
            values = F.conv2d(source, self._weight, self._bias, layer.stride, 0, layer.dilation, layer.groups)
        return values.add_(self._residual.image) if self._residual else values

    def _compute_kernel_span(self, axis: int) -> int:
        return (self._layer.kernel_size[axis] - 1) * self._layer.dilation[axis]

    def _compute_end_padding(self, axis: int) -> int:
        """Return the bottom or right padding: how far the last output reads past the source along `axis`."""
        layer = self._layer
        last_tap = (
            (layer.shape[2 + axis] - 1) * layer.stride[axis]
            - layer.padding[axis]
            + self._compute_kernel_span(axis)
        )
        return last_tap - (layer.source.shape[2 + axis] - 1) * layer.input_dilation[axis]

    def _has_symmetric_padding(self, axis: int) -> bool:
        padding = self._layer.padding[axis]
        return padding >= 0 and 0 <= padding - self._compute_end_padding(axis) < self._layer.stride[axis]

    def _compute_dense_transposed(self) -> Tensor:
        layer = self._layer
        weight = self._weight.flip(2, 3).unflatten(0, (layer.groups, -1)).transpose(1, 2).flatten(0, 1)
        padding = [self._compute_kernel_span(axis) - layer.padding[axis] for axis in (0, 1)]
        output_padding = [self._compute_end_padding(axis) - layer.padding[axis] for axis in (0, 1)]
        source = self._source.image
        return F.conv_transpose2d(
            source,
            weight,
            self._bias,
            layer.input_dilation,
            padding,
            output_padding,
            layer.groups,
            layer.dilation,
        )


class _CpuResample:
    def __init__(self, layer: ResampleLayer, states: Mapping[EngineLayer, CpuLayerState]) -> None:
        self._layer = layer
        self._source = states[layer.source]
        self._gather = WindowGather(self._source, layer.window)
        self._weights = [weight.to(self._source.rows.dtype) for weight in layer.weights or ()]

    def compute_pixels(self, pixels: PixelIndices) -> Tensor:
        taps = self._gather(pixels)
        if not self._weights:
            return taps.amax(dim=1)
        _, row, column = np.unravel_index(pixels, self._layer.shape.mask_shape)
        weights = self._weights[0][row][:, :, None] * self._weights[1][column][:, None, :]
        return taps.mul_(weights.flatten(1)[:, :, None]).sum(dim=1)

    def compute_dense(self) -> Tensor:
        values = self._source.image.permute(0, 2, 3, 1)
        for index, axis in enumerate(self._layer.window.axes):
            source, weight_shape = values, (-1, 1, 1)[: 3 - index]
            for tap in range(axis.tap_count):
                tap_values = source.index_select(1 + index, torch.from_numpy(axis.taps[:, tap].copy()))
                if self._weights:
                    tap_values *= self._weights[index][:, tap].view(weight_shape)
                    values = values.add_(tap_values) if tap else tap_values
                else:
                    values = torch.maximum(values, tap_values, out=values) if tap else tap_values
        return values.permute(0, 3, 1, 2)


class _CpuCombine:
    def __init__(self, layer: CombineLayer, states: Mapping[EngineLayer, CpuLayerState]) -> None:
        self._layer = layer
        self._states = states
        dtype = states[layer].rows.dtype
        self._bias = layer.bias.to(dtype)
        self._gathers = [WindowGather(states[term.source], term.window) for term in layer.terms]
        self._scales = [term.scale.to(dtype) for term in layer.terms]

    def compute_pixels(self, pixels: PixelIndices) -> Tensor:
        return self._combine_terms([gather(pixels)[:, 0] for gather in self._gathers])

    def compute_dense(self) -> Tensor:
        shape = self._layer.shape
        sources = [
            self._states[term.source].rows[:-1]
            if term.window.is_identity
            else gather(np.arange(shape.pixel_count))[:, 0]
            for term, gather in zip(self._layer.terms, self._gathers, strict=True)
        ]
        return self._combine_terms(sources).view(*shape.mask_shape, -1).permute(0, 3, 1, 2)

    def _combine_terms(self, sources: list[Tensor]) -> Tensor:
        terms = self._layer.terms
        operands = [
            source[:, term.source_channels.start : term.source_channels.stop]
            for source, term in zip(sources, terms, strict=True)
        ]
        values = self._bias.repeat(len(operands[0]), 1)
        if self._layer.is_product:
            return values.addcmul_(operands[0] * (self._scales[0] * self._scales[1]), operands[1])
        for term, operand, scale in zip(terms, operands, self._scales, strict=True):
            values[:, term.output_slice].addcmul_(operand, scale)
        return values
