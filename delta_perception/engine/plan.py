"""The ordered steps of a frame: sparse layers, and the dense torch operations between them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, fx
from torch.utils import _pytree as pytree

from delta_perception.engine.layers import CameraInputLayer, EngineLayer

_VIEW_OPERATIONS = (torch.ops.aten.view.default, torch.ops.aten._unsafe_view.default)


@dataclass(frozen=True, eq=False)
class DenseStep:
    """An operation that torch runs densely. `reason` explains why it has no sparse layer."""

    name: str
    node: fx.Node
    reason: str


@dataclass(frozen=True, eq=False)
class ExecutionPlan:
    """The steps of a converted module in execution order. `str` formats them as a table."""

    steps: list[EngineLayer | DenseStep]
    inputs: list[fx.Node]
    outputs: list[Any]  # nodes, and constants that the module returns unchanged
    output_structure: pytree.TreeSpec
    layer_by_node: dict[fx.Node, EngineLayer]
    constants: dict[fx.Node, Any]

    @cached_property
    def layers(self) -> list[EngineLayer]:
        return [step for step in self.steps if isinstance(step, EngineLayer)]

    @cached_property
    def camera_inputs(self) -> list[CameraInputLayer]:
        return [layer for layer in self.layers if isinstance(layer, CameraInputLayer)]

    @cached_property
    def output_layers(self) -> list[EngineLayer | None]:
        """The sparse layer that stores each output, or None if there is none."""
        return [self.layer_by_node.get(node) if isinstance(node, fx.Node) else None for node in self.outputs]

    @cached_property
    def work_share_per_pixel(self) -> NDArray[np.float64]:
        """For each layer, the multiplications of one pixel as a fraction of those of a dense pass."""
        per_pixel = np.array([layer.count_multiplications() for layer in self.layers], dtype=np.float64)
        return per_pixel / max(1.0, float(per_pixel @ [layer.shape.pixel_count for layer in self.layers]))

    def __str__(self) -> str:
        rows = [("step", "mode", "output", "operation")]
        for step in self.steps:
            if isinstance(step, DenseStep):
                shape = getattr(step.node.meta.get("val"), "shape", ())
                rows.append((step.name, "dense", "x".join(map(str, shape)), step.reason))
            else:
                description = step.describe_operation() + (f", {step.activation}" if step.activation else "")
                rows.append((step.name, "sparse", "x".join(map(str, step.shape)), description))
        widths = [max(len(row[column]) for row in rows) for column in range(4)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


class FrameValues:
    """One frame's value of each graph node. `get_layer_state` returns `[camera, channel, row, column]`."""

    def __init__(
        self, plan: ExecutionPlan, inputs: Sequence[Tensor], get_layer_state: Callable[[EngineLayer], Tensor]
    ) -> None:
        self._plan = plan
        self._get_layer_state = get_layer_state
        self._values: dict[fx.Node, Any] = dict(zip(plan.inputs, inputs, strict=True))

    def __getitem__(self, node: fx.Node) -> Any:
        if node in self._values:
            return self._values[node]
        if node in self._plan.constants:
            return self._plan.constants[node]
        return self._get_state_view(node).to(node.meta["val"].dtype)

    def _get_state_view(self, node: fx.Node) -> Tensor:
        return self._get_layer_state(self._plan.layer_by_node[node]).reshape(node.meta["val"].shape)

    def run_step(self, step: DenseStep) -> None:
        node = step.node
        arguments: Any
        arguments, keywords = fx.map_arg((node.args, node.kwargs), self.__getitem__)
        if node.target is torch.ops.aten.as_strided.default:  # its strides assume the traced memory layout
            traced = node.all_input_nodes[0].meta["val"]
            arguments = (
                arguments[0].new_empty_strided(traced.shape, traced.stride()).copy_(arguments[0]),
                *arguments[1:],
            )
        # The state is channels-last, so a view that was valid in the traced layout may need a copy.
        operation: Any = torch.reshape if node.target in _VIEW_OPERATIONS else node.target
        self._values[node] = operation(*arguments, **keywords)

    def get_outputs(self) -> list[Any]:
        """Return the flattened outputs. Those that a sparse layer stores are views of its state."""
        return [
            self._get_state_view(node) if layer else fx.map_arg(node, self.__getitem__)
            for node, layer in zip(self._plan.outputs, self._plan.output_layers, strict=True)
        ]
