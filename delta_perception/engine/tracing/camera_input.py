"""Folds a module's image preprocessing (permute, cast, normalise) into change detection."""

import torch
from torch import fx

from delta_perception.engine.layers import CameraInputLayer, LayerShape
from delta_perception.engine.tracing.affine import ARITHMETIC_OPERATIONS, match_affine
from delta_perception.engine.tracing.graph import TracedGraph, get_operation_name

PASS_THROUGH_OPERATIONS = (
    "alias",
    "clone",
    "contiguous",
    "detach",
    "dropout",
    "feature_dropout",
    "to",
    "_to_copy",
)
IMAGE_DTYPES = (torch.uint8, torch.float16, torch.float32, torch.float64)


def find_camera_input(graph: TracedGraph, node: fx.Node, shape: LayerShape) -> CameraInputLayer | None:
    """Return a camera input layer for `node`, or None unless it is a foldable function of an input image."""
    if node.meta["val"].dim() != 4 or shape.channels > CameraInputLayer.MAX_CHANNELS:
        return None
    axis_order: tuple[int, ...] = (0, 1, 2, 3)
    scale = torch.ones(shape.channels, dtype=torch.float64)
    bias = torch.zeros_like(scale)
    while node not in graph.inputs:
        name = get_operation_name(node)
        if name not in ("permute", *PASS_THROUGH_OPERATIONS, *ARITHMETIC_OPERATIONS):
            return None
        arguments = graph.bind_arguments(node)
        if name == "permute":
            axis_order = tuple(arguments.dims[axis] % 4 for axis in axis_order)
            node = arguments.input
        elif not node.meta["val"].is_floating_point() or getattr(arguments, "train", False):
            return None  # integers round and wrap
        elif name in PASS_THROUGH_OPERATIONS:
            node = arguments.input
        elif affine := match_affine(node, name, arguments, channel_axis=axis_order[1]):
            node, scale, bias = affine.source, scale * affine.scale, scale * affine.bias + bias
        else:
            return None
    if node.meta["val"].dtype not in IMAGE_DTYPES:
        return None
    return CameraInputLayer(
        name="input", shape=shape, node=node, axis_order=axis_order, scale=scale, bias=bias
    )
