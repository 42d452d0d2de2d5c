"""Finds state that a module keeps in plain attributes, which a trace would silently freeze."""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import copy, deepcopy
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

_BASE_MODULE_ATTRIBUTES = frozenset(vars(nn.Module()))
_CONTAINER_TYPES = (list, dict, deque)


def get_plain_attributes(module: nn.Module) -> dict[str, Any]:
    """Return the instance attributes of `module`, excluding those that every `nn.Module` has."""
    return {name: value for name, value in vars(module).items() if name not in _BASE_MODULE_ATTRIBUTES}


def _snapshot_attributes(module: nn.Module) -> dict[tuple[nn.Module, str], Any]:
    return {
        (submodule, name): copy(value) if type(value) in _CONTAINER_TYPES else value
        for submodule in module.modules()
        for name, value in get_plain_attributes(submodule).items()
    }


def _has_changed(current: Any, original: Any) -> bool:
    if type(current) in _CONTAINER_TYPES and type(original) is type(current):
        return list(map(id, pytree.tree_leaves(current))) != list(map(id, pytree.tree_leaves(original)))
    return current is not original


@contextmanager
def preserve_attributes(module: nn.Module) -> Iterator[list[str]]:
    """Revert the attribute assignments that calls of `module` make, and yield a list of their names."""
    original, assigned_names = _snapshot_attributes(module), []

    def restore_attributes(*_: Any) -> None:
        for (submodule, name), value in _snapshot_attributes(module).items():
            if (submodule, name) not in original:
                del vars(submodule)[name]
            elif _has_changed(value, original[submodule, name]):
                vars(submodule)[name] = original[submodule, name]
            else:
                continue
            assigned_names.append(name)

    with module.register_forward_hook(restore_attributes):
        yield assigned_names


def is_stateful(module: nn.Module, examples: Sequence[Tensor]) -> bool:
    """Return whether a call of `module` on other inputs changes its later result for `examples`."""
    module = deepcopy(module)
    other_inputs = [example + 1 if example.dtype != torch.bool else ~example for example in examples]
    first, _, repeated = (
        [
            leaf.clone()
            for leaf in pytree.tree_leaves(module(*map(torch.clone, inputs)))
            if isinstance(leaf, Tensor)
        ]
        for inputs in (examples, other_inputs, examples)
    )
    return not all(map(torch.equal, first, repeated))
