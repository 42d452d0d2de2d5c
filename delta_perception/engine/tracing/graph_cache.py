"""Caches traces on disk, since tracing takes longer than the rest of startup.

A cached graph refers to the module's tensors by name, without their values, so it is valid for any weights.
The module's operations must depend only on its plain attributes and on the source of its classes' packages.
"""

import hashlib
import operator
import pickle
import sys
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn
from torch.utils import _pytree as pytree

from delta_perception.cache import get_cache_directory, write_file_atomically
from delta_perception.engine.tracing.graph import ATTRIBUTE_KEY, MODULE_STACK_KEY, TracedGraph, trace_module
from delta_perception.engine.tracing.hidden_state import get_plain_attributes


class _NodeReference(NamedTuple):
    name: str


class _TensorLayout(NamedTuple):
    size: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype


class _SerializedNode(NamedTuple):
    name: str
    target: str | None  # None for an input, or a tensor of the module
    arguments: Any
    meta: dict[str, Any]


class _SerializedGraph(NamedTuple):
    nodes: list[_SerializedNode]
    outputs: Any
    output_structure: str


def get_cached_trace(module: nn.Module, examples: Sequence[Tensor]) -> TracedGraph:
    """Return the cached trace of `module`, or trace it and try to cache the result."""
    name = f"{_compute_cache_key(module, examples)}.pickle"
    with suppress(OSError, EOFError, pickle.UnpicklingError):  # missing, or truncated by a power failure
        return _deserialize_graph(
            pickle.loads((get_cache_directory("graphs") / name).read_bytes()), module, examples[0].device
        )
    graph = trace_module(module, examples)
    if serialized := _serialize_graph(graph, module):
        with suppress(OSError):  # a robot's home directory may be read-only
            write_file_atomically(get_cache_directory("graphs") / name, pickle.dumps(serialized))
    return graph


def _compute_cache_key(module: nn.Module, examples: Sequence[Tensor]) -> str:
    """Hash everything that the trace depends on."""
    submodules = dict(module.named_modules())
    packages = {type(submodule).__module__.partition(".")[0] for submodule in submodules.values()} - {"torch"}
    tensors = _get_named_tensors(module) | {str(index): example for index, example in enumerate(examples)}
    dependencies = (
        torch.__version__,
        [_hash_package_source(package) for package in sorted(packages | {"delta_perception"})],
        [
            (name, type(submodule), submodule.training, get_plain_attributes(submodule))
            for name, submodule in submodules.items()
        ],
        [(name, _get_tensor_layout(tensor), tensor.device) for name, tensor in tensors.items()],
    )
    return hashlib.sha256(repr(dependencies).encode()).hexdigest()[:32]


@cache
def _hash_package_source(package: str) -> str:
    paths = sorted(Path(str(sys.modules[package].__file__)).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()


def _get_named_tensors(module: nn.Module) -> dict[str, Tensor]:
    return dict(module.named_parameters(remove_duplicate=False)) | dict(
        module.named_buffers(remove_duplicate=False)
    )


def _get_tensor_layout(tensor: Tensor) -> _TensorLayout:
    return _TensorLayout(tuple(tensor.shape), tensor.stride(), tensor.dtype)


def _serialize_graph(graph: TracedGraph, module: nn.Module) -> _SerializedGraph | None:
    """Return `graph` in picklable form, or None if it has a folded constant, which may depend on weights."""
    tensors = _get_named_tensors(module)
    if any(node.meta.get(ATTRIBUTE_KEY) not in tensors for node in graph.constants):
        return None
    nodes = [
        _SerializedNode(
            node.name,
            None if node.op == "placeholder" else str(node.target),
            _replace_nodes_with_references((node.args, node.kwargs)),
            {key: node.meta[key] for key in (ATTRIBUTE_KEY, MODULE_STACK_KEY) if key in node.meta}
            | {"val": pytree.tree_map_only(Tensor, _get_tensor_layout, node.meta["val"])},
        )
        for node in (*graph.inputs, *graph.constants, *graph.operations)
    ]
    return _SerializedGraph(
        nodes, _replace_nodes_with_references(graph.outputs), pytree.treespec_dumps(graph.output_structure)
    )


def _replace_nodes_with_references(arguments: Any) -> Any:
    return fx.map_arg(arguments, lambda node: _NodeReference(node.name))


def _deserialize_graph(serialized: _SerializedGraph, module: nn.Module, device: torch.device) -> TracedGraph:
    fx_graph, tensors = fx.Graph(), _get_named_tensors(module)
    nodes: dict[str, fx.Node] = {}

    def resolve_tree(value: Any) -> Any:
        return pytree.tree_map(
            resolve_leaf, value, is_leaf=lambda item: isinstance(item, _NodeReference | _TensorLayout)
        )

    def resolve_leaf(leaf: Any) -> Any:
        if isinstance(leaf, _TensorLayout):
            return torch.empty_strided(leaf.size, leaf.stride, dtype=leaf.dtype, device="meta")
        return nodes[leaf.name] if isinstance(leaf, _NodeReference) else leaf

    graph = TracedGraph([], [], [], pytree.treespec_loads(serialized.output_structure), {}, device)
    for name, target, arguments, meta in serialized.nodes:
        node = (
            fx_graph.call_function(_resolve_operation(target), *resolve_tree(arguments))
            if target
            else fx_graph.placeholder(name)
        )
        node.meta, nodes[name] = resolve_tree(meta), node
        if ATTRIBUTE_KEY in meta:
            graph.constants[node] = tensors[meta[ATTRIBUTE_KEY]].detach()
        else:
            (graph.operations if target else graph.inputs).append(node)
    graph.outputs.extend(resolve_tree(serialized.outputs))
    return graph


def _resolve_operation(name: str) -> Any:
    """Return the operation with the printed name `name`, such as `aten.add.Tensor`."""
    return operator.getitem if name == str(operator.getitem) else operator.attrgetter(name)(torch.ops)
