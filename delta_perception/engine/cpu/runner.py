"""Runs an execution plan on the CPU, gathering only the pixels that must be recomputed."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from delta_perception.engine.cpu.camera_input import CpuChangeDetector
from delta_perception.engine.cpu.operations import create_operation
from delta_perception.engine.cpu.state import CpuLayerState
from delta_perception.engine.layers import CameraInputLayer, DenseInputLayer, EngineLayer
from delta_perception.engine.plan import DenseStep, ExecutionPlan, FrameValues
from delta_perception.engine.runner import FrameReport

VALUES_PER_BATCH = 1 << 20  # gathered at once, so that they stay in the cache
MIN_PIXELS_PER_BATCH = 512  # so that a large layer's weights are not read too often


class CpuRunner:
    """The `PlanRunner` for the CPU. It computes in float32, or in float64 for a float64 module."""

    max_sparse_work_share = 0.6

    def __init__(self, plan: ExecutionPlan, inputs: Sequence[Tensor]) -> None:
        self._plan = plan
        self._inputs = inputs
        is_double = any(node.meta["val"].dtype == torch.float64 for node in plan.layer_by_node)
        self._states = {
            layer: CpuLayerState(layer.shape, torch.float64 if is_double else torch.float32)
            for layer in plan.layers
        }
        self._detectors = {
            layer: CpuChangeDetector(layer, self._states[layer]) for layer in plan.camera_inputs
        }
        self._operations = {
            layer: create_operation(layer, self._states) for layer in plan.layers if layer.get_inputs()
        }
        self.reset()

    def set_thresholds(self, thresholds: NDArray[np.float64], dilation: int, refresh_frames: int) -> None:
        self._thresholds = dict(zip(self._plan.layers, thresholds, strict=True))
        self._dilation, self._refresh_frames = dilation, refresh_frames

    def reset(self) -> None:
        self._frame_number = 0

    def get_layer_state(self, layer: EngineLayer) -> Tensor:
        return self._states[layer].image

    def get_change_mask(self, layer: EngineLayer) -> Tensor:
        return torch.from_numpy(self._states[layer].change_mask.copy())

    def count_state_bytes(self) -> int:
        state_bytes = sum(state.rows.nbytes + state.change_mask.nbytes for state in self._states.values())
        return state_bytes + sum(2 * self.get_layer_state(layer).nbytes for layer in self._detectors)

    @torch.no_grad()
    @torch.autocast("cpu", enabled=False)
    def run(self, dense: bool) -> tuple[list[Any], FrameReport]:
        self._frame_number += 1
        values = FrameValues(self._plan, self._inputs, self.get_layer_state)
        moving_shares, pixel_counts = [], dict.fromkeys(self._plan.layers, 0)
        for step in self._plan.steps:
            if isinstance(step, DenseStep):
                values.run_step(step)
            elif isinstance(step, CameraInputLayer):
                moving_shares.append(self._update_camera_input(step, values[step.node], dense))
            elif isinstance(step, DenseInputLayer):
                self._update_dense_input(step, values[step.node].reshape(step.shape), dense)
            elif dense:
                self.get_layer_state(step).copy_(
                    step.activation.apply_in_place(self._operations[step].compute_dense())
                )
            else:
                pixel_counts[step] = self._update_layer(step)
        work_share = 1.0 if dense else float(self._plan.work_share_per_pixel @ list(pixel_counts.values()))
        return values.get_outputs(), FrameReport(dense, work_share, max(moving_shares, default=1.0))

    def _update_camera_input(self, layer: CameraInputLayer, frames: Tensor, dense: bool) -> float:
        detector = self._detectors[layer]
        moving_share = detector.detect_changes(frames, self._thresholds[layer])
        if dense:
            detector.store_all_pixels()
        else:
            period, height = self._refresh_frames, layer.shape.height
            refresh_phase = self._frame_number % period if period else -1
            detector.store_changed_pixels(
                self._dilation, np.arange(height) * period // height == refresh_phase
            )
        return moving_share

    def _update_dense_input(self, layer: DenseInputLayer, value: Tensor, dense: bool) -> None:
        state = self._states[layer]
        if dense:
            state.image.copy_(value)
        else:
            state.change_mask[:] = False
            rows = value.permute(0, 2, 3, 1).flatten(0, 2).to(state.rows.dtype)
            state.update(np.arange(layer.shape.pixel_count), rows, self._thresholds[layer])

    def _update_layer(self, layer: EngineLayer) -> int:
        """Recompute the pixels of `layer` that read a changed pixel, and return their count."""
        state, inputs = self._states[layer], layer.get_inputs()
        affected_masks = (
            window.propagate_changes(self._states[source].change_mask) for source, window in inputs
        )
        pixels = np.flatnonzero(reduce(np.logical_or, affected_masks))
        max_values_per_pixel = max(
            layer.shape.channels, *(window.tap_count * source.shape.channels for source, window in inputs)
        )
        batch_size = max(MIN_PIXELS_PER_BATCH, VALUES_PER_BATCH // max_values_per_pixel)
        state.change_mask[:] = False
        for batch in np.array_split(pixels, -(-len(pixels) // batch_size)) if len(pixels) else ():
            state.update(
                batch,
                layer.activation.apply_in_place(self._operations[layer].compute_pixels(batch)),
                self._thresholds[layer],
            )
        return len(pixels)
