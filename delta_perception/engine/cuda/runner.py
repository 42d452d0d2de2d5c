"""Runs a plan on a GPU: one CUDA graph for a sparse frame, and one for a dense frame."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from delta_perception.cuda import capture_graph, load_kernels, synchronize_stream
from delta_perception.engine.cuda.autotuning import autotune_tiles
from delta_perception.engine.cuda.camera_input import CudaChangeDetector
from delta_perception.engine.cuda.chunk_layers import (
    ChunkKernel,
    create_combine_kernel,
    create_dense_input_kernel,
    create_resample_kernel,
)
from delta_perception.engine.cuda.convolution import ConvolutionKernel
from delta_perception.engine.cuda.pixel_lists import PixelLists
from delta_perception.engine.cuda.state import DILATION, FRAME_NUMBER, REFRESH_FRAMES, DeviceState
from delta_perception.engine.cuda.stream_scheduler import StreamScheduler
from delta_perception.engine.layers import (
    CombineLayer,
    ConvolutionLayer,
    DenseInputLayer,
    EngineLayer,
    ResampleLayer,
)
from delta_perception.engine.plan import DenseStep, ExecutionPlan, FrameValues
from delta_perception.engine.runner import FrameReport

MAX_FRAME_NUMBER = 2**31 - 2


class CudaRunner:
    """The `PlanRunner` for a GPU."""

    max_sparse_work_share = 0.7

    def __init__(self, plan: ExecutionPlan, inputs: Sequence[Tensor]) -> None:
        self._plan, self._inputs, self._device = plan, inputs, inputs[0].device
        self._state = state = DeviceState(plan, self._device)
        self._lists = lists = PixelLists(plan, state)
        self._detectors: dict[EngineLayer, CudaChangeDetector] = {
            layer: CudaChangeDetector(
                layer, inputs[plan.inputs.index(layer.node)], state, lists.get_counter(layer)
            )
            for layer in plan.camera_inputs
        }
        self._staging: dict[EngineLayer, Tensor] = {}
        self._kernels = {
            layer: self._create_kernel(layer) for layer in plan.layers if layer not in self._detectors
        }
        self._count_indices = np.array([lists.count_index[layer] for layer in plan.layers], dtype=np.intp)
        self._dependencies = {layer: lists.get_dependencies(layer) for layer in plan.layers}
        load_kernels([kernel.source for kernel in self._kernels.values()], self._device)

        # Warm up before the capture, during which loading a kernel or initializing torch's is not allowed.
        self.reset()
        for dense in (True, False):
            self.launch(dense)
        autotune_tiles(
            {
                layer: kernel
                for layer, kernel in self._kernels.items()
                if isinstance(kernel, ConvolutionKernel)
            },
            state,
        )
        self._graphs = {
            dense: capture_graph(partial(self.launch, dense), self._device) for dense in (False, True)
        }
        self.reset()

    def _create_kernel(self, layer: EngineLayer) -> ChunkKernel | ConvolutionKernel:
        if isinstance(layer, ConvolutionLayer) and not layer.is_depthwise:
            return ConvolutionKernel(layer, self._state)
        if isinstance(layer, ConvolutionLayer | ResampleLayer):
            return create_resample_kernel(layer, self._state)
        if isinstance(layer, CombineLayer):
            return create_combine_kernel(layer, self._state)
        assert isinstance(layer, DenseInputLayer)
        kernel, self._staging[layer] = create_dense_input_kernel(layer, self._state)
        return kernel

    def launch(self, dense: bool) -> list[Any]:
        """Enqueue the kernels of one frame. Call `read_report` after they have finished."""
        values = FrameValues(self._plan, self._inputs, self.get_layer_state)
        scheduler = StreamScheduler(self._device, self._dependencies)
        for step in self._plan.steps:
            if isinstance(step, DenseStep):
                scheduler.join_streams()
                values.run_step(step)
                continue
            if isinstance(step, DenseInputLayer):
                scheduler.join_streams()
                self._staging[step].copy_(values[step.node].reshape(step.shape))
            with scheduler.select_stream(step) as overlap:
                if step in self._detectors:
                    self._detectors[step].launch(dense, overlap)
                else:
                    self._launch_layer(step, dense, overlap)
        scheduler.join_streams()
        self._lists.end_frame()
        return values.get_outputs()

    def _launch_layer(self, layer: EngineLayer, dense: bool, overlap: bool) -> None:
        for layer_input in () if dense else self._lists.collected_inputs[layer]:
            detector = self._detectors.get(layer_input.source)
            self._lists.collect_pixels(
                layer,
                layer_input,
                detector.change_bitmask if detector else self._lists.get_change_stamps(layer_input.source),
                overlap,
            )
        arguments = (
            self._state.build_dense_arguments(layer) if dense else self._lists.build_sparse_arguments(layer)
        )
        self._kernels[layer].launch(arguments, overlap)

    def set_thresholds(self, thresholds: NDArray[np.float64], dilation: int, refresh_frames: int) -> None:
        self._state.threshold_table.copy_(torch.from_numpy(thresholds))
        self._state.frame[DILATION], self._state.frame[REFRESH_FRAMES] = dilation, refresh_frames

    def reset(self) -> None:
        self._lists.reset_stamps()
        self._frame_count = 0
        self._state.frame[FRAME_NUMBER] = 1

    def run(self, dense: bool) -> tuple[list[Any], FrameReport]:
        graph, outputs = self._graphs[dense]
        graph.replay()
        # Synchronizing here allows a frame that overflowed to be recomputed before it is returned.
        synchronize_stream(self._device)
        return outputs, self.read_report(dense)

    def read_report(self, dense: bool) -> FrameReport:
        self._frame_count += 1
        if self._frame_count == MAX_FRAME_NUMBER:
            self._wrap_frame_number()
        counts, index = self._lists.reported_counts, self._lists.count_index
        moving_fractions = (
            int(counts[index[layer]]) / detector.segment_count for layer, detector in self._detectors.items()
        )
        work_share = 1.0 if dense else float(self._plan.work_share_per_pixel @ counts[self._count_indices])
        return FrameReport(dense, work_share, max(moving_fractions, default=1.0), bool(counts[-1]))

    def _wrap_frame_number(self) -> None:
        """Restart the frame counter before it overflows, keeping the last frame's change masks."""
        outputs = [layer for layer in self._plan.output_layers if layer and layer not in self._detectors]
        masks = [self.get_change_mask(layer) for layer in outputs]
        self.reset()
        self._state.frame[FRAME_NUMBER], self._frame_count = 2, 1
        for layer, mask in zip(outputs, masks, strict=True):
            self._lists.get_change_stamps(layer).copy_(mask.flatten())

    def get_layer_state(self, layer: EngineLayer) -> Tensor:
        return self._state.get_image(layer)

    def get_change_mask(self, layer: EngineLayer) -> Tensor:
        if layer in self._detectors:
            return self._detectors[layer].get_change_mask()
        return (self._lists.get_change_stamps(layer) == self._state.frame[FRAME_NUMBER] - 1).view(
            layer.shape.mask_shape
        )

    def count_state_bytes(self) -> int:
        layer_bytes = sum(self._state.rows[layer].nbytes for layer in (*self._plan.layers, *self._staging))
        return (
            layer_bytes
            + self._lists.count_state_bytes()
            + sum(detector.count_state_bytes() for detector in self._detectors.values())
        )
