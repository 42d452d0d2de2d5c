"""A module as a graph of ATen operations without mutation, with its constants folded."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils import _pytree as pytree

from delta_perception.engine.tracing.hidden_state import is_stateful, preserve_attributes
from delta_perception.errors import InputError

# Keys of a node's `meta`: the name of the module tensor that it represents, and the modules that created it.
ATTRIBUTE_KEY, MODULE_STACK_KEY = "attribute", "nn_module_stack"
_MODE_DEPENDENT_MODULES = (nn.modules.batchnorm._BatchNorm, nn.modules.dropout._DropoutNd)


@dataclass(frozen=True)
class TracedGraph:
    inputs: list[fx.Node]
    operations: list[fx.Node]
    outputs: list[Any]
    output_structure: pytree.TreeSpec
    constants: dict[fx.Node, Any]
    device: torch.device

    def bind_arguments(self, node: fx.Node) -> SimpleNamespace:
        """Return the arguments of `node` by ATen name, with defaults applied and constants resolved."""
        declared = node.target._schema.arguments  # type: ignore[union-attr]
        values = {argument.name: argument.default_value for argument in declared}
        values.update(zip(list(values), node.args, strict=False), **node.kwargs)
        values = {"input" if name == "self" else name: value for name, value in values.items()}
        return SimpleNamespace(**fx.map_arg(values, lambda source: self.constants.get(source, source)))


def get_operation_name(node: fx.Node) -> str:
    """Return the operation's name without namespace or overload, such as `conv2d`."""
    return str(getattr(node.target, "overloadpacket", node.target).__name__)  # type: ignore[union-attr]


def get_step_name(node: fx.Node) -> str:
    """Return the path of the `torch.nn` module that created `node`, or else `<parent path>.<operation>`."""
    path, module_type = next(reversed(node.meta.get(MODULE_STACK_KEY, {}).values()), ("", ""))
    if path and str(module_type).startswith("torch.nn."):
        return str(path)
    return f"{path}.{get_operation_name(node)}".removeprefix(".")


def trace_module(module: nn.Module, examples: Sequence[Tensor]) -> TracedGraph:
    """Trace `module` on `examples`. Raise InputError if it is stateful or has data-dependent control flow."""
    program = _export_module(module, examples)
    tensors = {**program.state_dict, **program.constants}
    placeholders = program.graph.find_nodes(op="placeholder")
    inputs, constants = [], {}
    for node, spec in zip(placeholders, program.graph_signature.input_specs, strict=True):
        if spec.kind == InputKind.USER_INPUT:
            inputs.append(node)
        else:
            constants[node], node.meta[ATTRIBUTE_KEY] = tensors[spec.target].detach(), spec.target

    outputs = []
    for value, output_spec in zip(
        program.graph.output_node().args[0], program.graph_signature.output_specs, strict=True
    ):
        if output_spec.kind == OutputKind.USER_OUTPUT:
            outputs.append(value)
        elif output_spec.kind != OutputKind.USER_INPUT_MUTATION:
            raise _build_stateful_error(output_spec.target)

    operations = []
    for node in program.graph.nodes:
        if node.op == "get_attr":
            constants[node] = getattr(program.graph_module, node.target)
        elif node.op == "call_function" and not get_operation_name(node).startswith("_assert"):
            _check_fixed_size(node)
            is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
            if not is_random and all(source in constants for source in node.all_input_nodes):
                arguments, keywords = fx.map_arg((node.args, node.kwargs), constants.__getitem__)
                constants[node] = node.target(*arguments, **keywords)
            else:
                operations.append(node)
    return TracedGraph(inputs, operations, outputs, program.call_spec.out_spec, constants, examples[0].device)


def _export_module(module: nn.Module, examples: Sequence[Tensor]) -> Any:
    for name, submodule in module.named_modules():
        if submodule.training and isinstance(submodule, _MODE_DEPENDENT_MODULES):
            raise InputError(
                f"The module's {name or 'top level'} is in training mode. Call `module.eval()` first."
            )
    try:
        with warnings.catch_warnings(), preserve_attributes(module) as assigned_names:
            warnings.simplefilter("ignore", FutureWarning)  # torch calls its own deprecated APIs
            program = torch.export.export(
                module, tuple(example.clone() for example in examples), strict=False
            )
            schemas = (getattr(node.target, "_schema", None) for node in program.graph.nodes)
            if any(schema and schema.is_mutable for schema in schemas):
                program = program.run_decompositions({})
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise InputError(
            f"The module cannot be traced on this example ({type(error).__name__}: {cause}). Check that it "
            "runs on the example, holds no TorchScript, and returns tensors in tuples, lists or dicts. "
            "Convert only the part whose control flow does not depend on the values."
        ) from error
    if assigned_names and is_stateful(module, examples):
        raise _build_stateful_error(assigned_names[0])
    return program


def _build_stateful_error(attribute: str) -> InputError:
    return InputError(
        f"The module cannot be traced: it changes its own {attribute} on each call. "
        "Convert the stateless part of it."
    )


def _check_fixed_size(node: fx.Node) -> None:
    for value in pytree.tree_leaves(node.meta.get("val")):
        sizes = value.shape if isinstance(value, Tensor) else [value]
        if any(isinstance(size, torch.SymInt | torch.SymFloat | torch.SymBool) for size in sizes):
            raise InputError(
                f"The module cannot be traced: {get_step_name(node)} turns values into a size or a number. "
                "Convert the part before it, and run the rest on the result."
            )
