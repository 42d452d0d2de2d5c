"""Lowers each graph operation to a layer with a rule, or folds it into the preceding layer."""

from collections import Counter
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

from torch import Tensor, fx

from delta_perception.engine.layers import CameraInputLayer, DenseInputLayer, EngineLayer, LayerShape
from delta_perception.engine.plan import DenseStep, ExecutionPlan
from delta_perception.engine.tracing.camera_input import find_camera_input
from delta_perception.engine.tracing.graph import TracedGraph, get_operation_name, get_step_name
from delta_perception.errors import InputError

MAX_SIDE_PIXELS = 16_384
MAX_LAYER_ELEMENTS = 2**31 - 1  # in one layer, with its channels rounded up to 8

LoweringRule = Callable[["PlanBuilder", fx.Node, SimpleNamespace], EngineLayer]


class NotSparseError(Exception):
    """Raised by a rule, before it modifies anything. The message is the reason in the printed plan."""


def get_layer_shape(node: fx.Node) -> LayerShape:
    """Return the shape of the value of `node`. A `[camera, channel]` value is treated as a 1x1 image."""
    value = node.meta.get("val")
    if not isinstance(value, Tensor) or not value.is_floating_point() or value.dim() not in (2, 4):
        raise NotSparseError("not a batch of floating-point images")
    if value.numel() == 0:
        raise NotSparseError("empty")
    return LayerShape(*(*value.shape, 1, 1)[:4])


class PlanBuilder:
    """Builds the plan of `graph`. `rules` maps an operation name to its lowering rule."""

    def __init__(self, graph: TracedGraph, rules: Mapping[str, LoweringRule]) -> None:
        self.graph = graph
        self.rules = rules
        self._steps: list[EngineLayer | DenseStep] = []
        self._layer_by_node: dict[fx.Node, EngineLayer] = {}
        self._input_layers: dict[fx.Node, EngineLayer] = {}
        self._layer_use_counts: Counter[EngineLayer] = Counter()
        self._node_use_counts: Counter[fx.Node] = Counter()
        fx.map_arg([graph.outputs, [(node.args, node.kwargs) for node in graph.operations]], self._count_use)

    def _count_use(self, node: fx.Node) -> None:
        self._node_use_counts[node] += 1

    def build(self) -> ExecutionPlan:
        for node in self.graph.operations:
            try:
                self._lower_node(node)
            except NotSparseError as reason:
                self._steps.append(
                    DenseStep(get_step_name(node), node, f"{get_operation_name(node)}: {reason}")
                )
        steps = self._find_live_steps()
        _deduplicate_names([step for step in steps if isinstance(step, EngineLayer)])
        graph = self.graph
        return ExecutionPlan(
            steps,
            graph.inputs,
            graph.outputs,
            graph.output_structure,
            self._layer_by_node,
            self._copy_constants(steps),
        )

    def _lower_node(self, node: fx.Node) -> None:
        rule = self.rules.get(get_operation_name(node))
        if rule is None:
            raise NotSparseError("no sparse form")
        shape = get_layer_shape(node)
        if max(shape[2:]) > MAX_SIDE_PIXELS or shape.pixel_count * (shape.channels + 7) > MAX_LAYER_ELEMENTS:
            raise InputError(
                f"{get_step_name(node)} has the shape {tuple(shape)}. The limits are {MAX_SIDE_PIXELS} "
                f"pixels per side and {MAX_LAYER_ELEMENTS} values. Use smaller images or fewer cameras."
            )
        arguments = self.graph.bind_arguments(node) if hasattr(node.target, "_schema") else SimpleNamespace()
        layer = rule(self, node, arguments)
        if layer in self._layer_use_counts:
            self._layer_use_counts[layer] -= 1  # this node was one of its consumers
            if self._layer_use_counts[layer] == 0:  # the folded operation may read a later layer
                self._steps.remove(layer)
                self._steps.append(layer)
        else:
            self._steps.append(layer)
        self._layer_use_counts[layer] += self._node_use_counts[node]
        self._layer_by_node[node] = layer

    def is_sparse(self, value: Any) -> bool:
        return isinstance(value, fx.Node) and value in self._layer_by_node

    def get_sparse_layer(self, value: Any) -> EngineLayer:
        """Return the layer that stores `value`, or raise NotSparseError.

        Rules for cheap operations use this, so that such an operation on a dense value stays dense.
        """
        if not self.is_sparse(value):
            raise NotSparseError("its input is dense")
        return self._layer_by_node[value]

    def get_or_create_layer(self, value: Any) -> EngineLayer:
        """Return the layer that stores `value`, creating a change-detecting input layer if it is dense."""
        if not isinstance(value, fx.Node):
            raise NotSparseError("a constant that varies over the image")
        if self.is_sparse(value):
            return self._layer_by_node[value]
        if value not in self._input_layers:
            shape = get_layer_shape(value)
            name = "input" if value in self.graph.inputs else f"{get_step_name(value)}.changes"
            layer = find_camera_input(self.graph, value, shape) or DenseInputLayer(
                name=name, shape=shape, node=value
            )
            self._input_layers[value] = layer
            self._steps.append(layer)
        return self._input_layers[value]

    def add_layer(self, layer: EngineLayer) -> EngineLayer:
        """Add an intermediate layer, for a rule that creates more layers than the one that it returns."""
        self._steps.append(layer)
        return layer

    def can_fold_into(self, layer: EngineLayer) -> bool:
        """Whether `layer` has a single consumer and no activation, so that an operation can be fused."""
        return self._layer_use_counts[layer] == 1 and not layer.activation

    def _find_live_steps(self) -> list[EngineLayer | DenseStep]:
        """Return the steps that the outputs depend on, in execution order."""
        live: set[EngineLayer | fx.Node] = set()

        def mark_live(node: fx.Node) -> None:
            live.add(self._layer_by_node.get(node, node))

        fx.map_arg(self.graph.outputs, mark_live)
        steps: list[EngineLayer | DenseStep] = []
        for step in reversed(self._steps):
            if isinstance(step, DenseStep) and step.node in live:
                fx.map_arg(step.node.all_input_nodes, mark_live)
            elif isinstance(step, EngineLayer) and step in live:
                live.update(layer_input.source for layer_input in step.get_inputs())
                if isinstance(step, CameraInputLayer | DenseInputLayer):
                    live.add(step.node)
            else:
                continue
            steps.append(step)
        return steps[::-1]

    def _copy_constants(self, steps: list[EngineLayer | DenseStep]) -> dict[fx.Node, Any]:
        """Copy the constants of dense steps and outputs, so that later training cannot alter them."""
        nodes = [
            source for step in steps if isinstance(step, DenseStep) for source in step.node.all_input_nodes
        ]
        nodes += [output for output in self.graph.outputs if isinstance(output, fx.Node)]
        values = {node: self.graph.constants[node] for node in nodes if node in self.graph.constants}
        return {node: value.clone() if isinstance(value, Tensor) else value for node, value in values.items()}


def _deduplicate_names(layers: list[EngineLayer]) -> None:
    name_counts: Counter[str] = Counter()
    for layer in layers:
        name_counts[layer.name] += 1
        if name_counts[layer.name] > 1:
            layer.name = f"{layer.name}#{name_counts[layer.name]}"
