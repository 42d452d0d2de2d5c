"""Runs the network of an encoder or a decoder, in the engine or densely."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from delta_perception.engine import Thresholds, convert_cached_module


class NetworkRunner:
    """Runs `module` on `input`, densely if `thresholds` is None. Results are valid until the next call."""

    def __init__(self, module: nn.Module, example: Tensor, thresholds: Thresholds | None) -> None:
        self._module = module
        self.engine = None if thresholds is None else convert_cached_module(module, example)
        if self.engine and thresholds:
            # Another version may have tuned a layer that this one fuses. Dropping its threshold is safe.
            names = {layer.name for layer in self.engine.plan.layers}
            layers = {name: value for name, value in thresholds.layers.items() if name in names}
            self.engine.thresholds = replace(thresholds, layers=layers)
        self.input = self.engine.input if self.engine else example

    def __call__(self) -> Any:
        return self.engine(self.input, copy=False) if self.engine else self._module(self.input)

    @property
    def work_share(self) -> float:
        return self.engine.last_frame.work_share if self.engine else 1.0

    def scale_thresholds(self, scale: float) -> None:
        if self.engine and scale != self.engine.threshold_scale:
            self.engine.threshold_scale = scale

    def reset(self, cameras: list[int] | None = None) -> None:
        if self.engine:
            self.engine.reset(cameras)

    def get_changed_input(self) -> Tensor:
        """Return the changed pixels, bool `[camera, row, column]`. `input` must hold camera frames."""
        return (
            self.engine.changed_input()
            if self.engine
            else torch.ones_like(self.input[..., 0], dtype=torch.bool)
        )

    def get_changed_output(self) -> Tensor | None:
        """Return the change mask of the first output, or None if any pixel may have changed."""
        return self.engine.changed_outputs()[0] if self.engine and not self.engine.last_frame.dense else None
