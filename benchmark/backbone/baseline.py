"""The dense baseline: batch norm folded, channels-last, cuDNN's fused convolutions, in a CUDA graph."""

from collections.abc import Callable
from copy import deepcopy
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn
from torch.nn.utils.fusion import fuse_conv_bn_weights
from torch.utils import _pytree as pytree

from delta_perception.cuda import capture_graph
from delta_perception.engine.tracing.graph import TracedGraph, get_operation_name, trace_module
from delta_perception.models.resnet import NormalizeFrames


class NormalizedNetwork(nn.Module):
    """Wraps a network that expects normalised images, so that it accepts uint8 frames."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.normalize, self.network = NormalizeFrames(), network

    def forward(self, frames: Tensor) -> object:
        return self.network(self.normalize(frames))


def _find_sole_user(node: fx.Node, *names: str) -> fx.Node | None:
    user = next(iter(node.users))
    return (
        user
        if len(node.users) == 1 and user.op == "call_function" and get_operation_name(user) in names
        else None
    )


def _to_cudnn_format(value: object) -> object:
    if not isinstance(value, Tensor) or not value.is_floating_point():
        return value
    return value.half().contiguous(memory_format=torch.channels_last) if value.dim() == 4 else value.half()


def _fuse_convolution(
    graph: TracedGraph, node: fx.Node, fused_nodes: set[fx.Node]
) -> tuple[list[fx.Node], Callable, tuple]:
    """Return the nodes that one fused call replaces, the function to call, and its arguments."""
    conv, replaced_nodes = graph.bind_arguments(node), [node]
    weight, bias = conv.weight, conv.bias
    if norm_node := _find_sole_user(node, "batch_norm", "_native_batch_norm_legit_no_training"):
        norm = graph.bind_arguments(norm_node)
        statistics = (norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias)
        weight, bias = fuse_conv_bn_weights(weight, bias, *statistics)
        replaced_nodes += [norm_node, *filter(None, [_find_sole_user(norm_node, "getitem")])]
    weight, bias = _to_cudnn_format(weight), _to_cudnn_format(bias)
    geometry = (conv.stride, conv.padding, conv.dilation, conv.groups)
    if conv.groups == 1 and (relu := _find_sole_user(replaced_nodes[-1], "relu")):
        return [*replaced_nodes, relu], torch.cudnn_convolution_relu, (conv.input, weight, bias, *geometry)
    add = _find_sole_user(replaced_nodes[-1], "add")
    if conv.groups == 1 and add and add not in fused_nodes and (relu := _find_sole_user(add, "relu")):
        (shortcut,) = (operand for operand in add.args if operand is not replaced_nodes[-1])
        arguments = (conv.input, weight, shortcut, 1.0, bias, *geometry)
        return [*replaced_nodes, add, relu], torch.cudnn_convolution_add_relu, arguments
    return replaced_nodes, F.conv2d, (conv.input, weight, bias, *geometry)


def build_fused_network(graph: TracedGraph) -> Callable[[Tensor], object]:
    """Return `graph` as a float16 function, with batch norm, add and ReLU fused into the convolutions."""
    constants = {node: _to_cudnn_format(value) for node, value in graph.constants.items()}
    calls = {node: (partial(node.target, **node.kwargs), node.args) for node in graph.operations}
    fused_nodes: set[fx.Node] = set()
    for node in graph.operations:
        if get_operation_name(node) == "conv2d":
            replaced_nodes, function, arguments = _fuse_convolution(graph, node, fused_nodes)
            fused_nodes.update(replaced_nodes)
            calls[replaced_nodes[-1]] = function, arguments
            for folded in replaced_nodes[:-1]:
                del calls[folded]
    last_user = {
        source: node
        for node, (_, arguments) in calls.items()
        for source in pytree.tree_leaves(arguments)
        if isinstance(source, fx.Node)
    }

    def run_network(image: Tensor) -> object:
        values = {**constants, graph.inputs[0]: image}
        for node, (function, arguments) in calls.items():
            values[node] = function(*fx.map_arg(arguments, values.__getitem__))
            for source in [
                candidate
                for candidate, user in last_user.items()
                if user is node and candidate not in graph.outputs
            ]:
                del values[source]  # so that its memory is reused, as in the module
        return pytree.tree_unflatten([values[node] for node in graph.outputs], graph.output_structure)

    return run_network


class DenseBaseline:
    """Runs a module densely in a CUDA graph. Each call overwrites the previous result.

    The module's `normalize` attribute must be a `NormalizeFrames`.
    """

    def __init__(self, module: nn.Module, frames: Tensor) -> None:
        module = deepcopy(module).float()
        normalize, module.normalize = module.normalize, nn.Identity()
        network = build_fused_network(trace_module(module, [normalize(frames)]))
        scale, offset = (1 / normalize.deviation).half(), (-normalize.mean / normalize.deviation).half()
        self.frames = frames.clone()

        def run_network() -> object:
            return network(torch.addcmul(offset, self.frames.permute(0, 3, 1, 2), scale))

        with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, benchmark=True):
            run_network()
            self._graph, self._result = capture_graph(run_network, frames.device)
        self.run_network = run_network  # owns the weights that the graph reads

    def __call__(self, frames: Tensor) -> object:
        self.frames.copy_(frames)
        self._graph.replay()
        return self._result
