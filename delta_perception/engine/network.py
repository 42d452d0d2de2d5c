"""`convert`, and the callable that it returns."""

import inspect
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor, fx, nn
from torch.utils import _pytree as pytree

from delta_perception.cuda import select_device
from delta_perception.engine.cpu.runner import CpuRunner
from delta_perception.engine.cuda.runner import CudaRunner
from delta_perception.engine.dense_switch import DenseModeSwitch
from delta_perception.engine.layers import CameraInputLayer, EngineLayer
from delta_perception.engine.runner import STORE_ALL, FrameReport, PlanRunner
from delta_perception.engine.thresholds import Thresholds, validate_threshold
from delta_perception.engine.tracing import build_execution_plan
from delta_perception.engine.tracing.graph import TracedGraph, trace_module
from delta_perception.engine.tracing.graph_cache import get_cached_trace
from delta_perception.errors import InputError

MAX_ROUNDING_ERROR = 0.05  # max relative fp16 error of an output on the example; fp32 is used above it
_INITIAL_REPORT = FrameReport(dense=True, work_share=1.0, moving_share=1.0)


def convert(
    module: nn.Module, example: Tensor | Sequence[Tensor], threshold: float | Thresholds = 0.0
) -> "DeltaNetwork":
    """Return a callable with the inputs and outputs of `module` that recomputes only changed pixels.

    module: in evaluation mode, on the device of `example`. It needs no adaptation, and is not modified.
    example: one or more inputs with the shape and dtype of every frame. The first axis is the camera.
    threshold: 0 equals the dense network. A number is a fraction of each camera's contrast and of each
        layer's root mean square on `example`, which should then be a typical frame.
    """
    examples = [example] if isinstance(example, Tensor) else example
    if not isinstance(module, nn.Module):
        raise InputError(f"convert takes a torch.nn.Module, not {type(module).__name__}.")
    if not isinstance(examples, list | tuple) or {isinstance(tensor, Tensor) for tensor in examples} != {
        True
    }:
        raise InputError(f"The example must be a tensor or a tuple of tensors, not {type(example).__name__}.")
    return DeltaNetwork(module, examples, threshold)


def convert_cached_module(
    module: nn.Module, example: Tensor, threshold: float | Thresholds = 0.0
) -> "DeltaNetwork":
    """Convert like `convert`, caching the trace on disk. Verified only for this project's networks."""
    return DeltaNetwork(module, [example], threshold, get_cached_trace)


class DeltaNetwork:
    """A converted module. It is stateful: pass one video stream per camera, from one thread."""

    @torch.inference_mode(False)
    @torch.no_grad()
    def __init__(
        self,
        module: nn.Module,
        examples: Sequence[Tensor],
        threshold: float | Thresholds,
        tracer: Callable[[nn.Module, Sequence[Tensor]], TracedGraph] = trace_module,
    ) -> None:
        self.device = _select_common_device(module, examples)
        self.inputs = [example.detach().clone() for example in examples]
        self.plan = build_execution_plan(tracer(module, self.inputs))
        self.camera_count = len(self.input)
        self._module = module
        self._fp32_module: nn.Module | None = None
        self._runner: PlanRunner = (CudaRunner if self.device.type == "cuda" else CpuRunner)(
            self.plan, self.inputs
        )
        self._threshold_scale = 1.0
        self._is_capturing = False  # into a `Joint`'s graph
        self._cameras_to_reset: set[int] = set()
        self._thresholds = Thresholds()
        self._upload_thresholds()

        self.last_frame = _INITIAL_REPORT
        if self.device.type == "cuda" and not self._is_close_to_module(self._run_example()):
            self._enable_fp32_fallback("fp16 cannot represent this network's values on the example")
        self.thresholds = threshold
        self.reset()

    @property
    def input(self) -> Tensor:
        """The buffer of the first input. Writing a frame into it and passing it avoids a copy."""
        return self.inputs[0]

    def __call__(self, *inputs: Tensor, copy: bool = True, **named_inputs: Tensor) -> Any:
        """Run one frame. `copy=False` returns read-only views, fp16 on a GPU, valid until the next call."""
        self._copy_inputs(self._order_inputs(inputs, named_inputs) if named_inputs else inputs)
        if self._fp32_module is None:
            if self._is_capturing and isinstance(self._runner, CudaRunner):
                outputs, is_valid = self._runner.launch(self.last_frame.dense), True
            else:
                outputs, report = self._runner.run(self.next_frame_is_dense)
                is_valid = self._finish_frame(report)
            if is_valid:
                if copy:
                    outputs = list(map(_copy_output, outputs, self.plan.outputs))
                return pytree.tree_unflatten(outputs, self.plan.output_structure)
        self.last_frame = FrameReport(dense=True, work_share=1.0, moving_share=1.0)
        return self._run_fp32_fallback()

    def reset(self, cameras: int | Iterable[int] | None = None) -> None:
        """Reset the state of `cameras` (default: all), so that their next frame is computed densely."""
        if cameras is None:
            self._runner.reset()
            self._dense_switch = DenseModeSwitch(self._runner.max_sparse_work_share)
            self._has_previous_frame = False
            return
        camera_indices: list[Any] = np.ravel(
            list(cameras) if isinstance(cameras, Iterable) else cameras
        ).tolist()
        for camera in camera_indices:
            if type(camera) is not int or camera not in range(self.camera_count):
                raise InputError(f"There is no camera {camera!r} to reset. Use 0 to {self.camera_count - 1}.")
        self._cameras_to_reset.update(camera_indices)
        self._upload_thresholds()

    @property
    def thresholds(self) -> Thresholds:
        """The change thresholds. Lowering any of them makes the next frame dense.

        An assigned number is passed to `compute_relative_thresholds`.
        """
        return self._thresholds

    @thresholds.setter
    def thresholds(self, thresholds: float | Thresholds) -> None:
        if not isinstance(thresholds, Thresholds):
            thresholds = self.compute_relative_thresholds(thresholds)
        if unknown := sorted(thresholds.layers.keys() - {layer.name for layer in self.plan.layers}):
            raise InputError(
                f"The thresholds name a layer that this network lacks: {unknown[0]}. "
                "They belong to another model; `print(network.plan)` lists the layers."
            )
        previous, self._thresholds = self._thresholds, thresholds
        lowered = (thresholds.layers.get(name, 0) < value for name, value in previous.layers.items())
        if thresholds.input < previous.input or any(lowered):
            self.reset()
        self._upload_thresholds()

    @property
    def threshold_scale(self) -> float:
        """The factor on every threshold, from the next frame on. Lowering it makes that frame dense."""
        return self._threshold_scale

    @threshold_scale.setter
    def threshold_scale(self, scale: float) -> None:
        validate_threshold("The threshold scale", scale)
        if scale < self._threshold_scale:
            self.reset()
        self._threshold_scale = scale
        self._upload_thresholds()

    def compute_relative_thresholds(self, fraction: float) -> Thresholds:
        """Return thresholds of `fraction` times each camera's contrast and each layer's root mean square.

        The root mean square is measured on the last frame.
        """
        validate_threshold("The threshold", fraction)
        fraction = float(fraction)
        if fraction == 0 or self._fp32_module is not None:
            return Thresholds()
        layers = [layer for layer in self.plan.layers if not isinstance(layer, CameraInputLayer)]
        rms_values = [
            self.get_layer_state(layer.name).float().square().mean().sqrt().nan_to_num(0, 0)
            for layer in layers
        ]
        return Thresholds(
            fraction,
            {layer.name: fraction * rms.item() for layer, rms in zip(layers, rms_values, strict=True)},
        )

    def get_layer_state(self, name: str) -> Tensor:
        """Return a read-only view of the stored output of layer `name`, `[camera, channel, row, column]`."""
        layers = {layer.name: layer for layer in self.plan.layers}
        if name not in layers:
            raise InputError(f"There is no layer {name!r}. `print(network.plan)` lists them.")
        if self.last_frame is _INITIAL_REPORT:  # on a CPU, the example is run lazily
            self._run_example()
        return self._runner.get_layer_state(layers[name])

    def changed_input(self) -> Tensor:
        """Return the pixels of the first image input that the last frame updated, `[camera, row, column]`."""
        if not self.plan.camera_inputs:
            raise InputError("This network has no image (up to 4 channels) among its inputs.")
        return self._get_change_mask(self.plan.camera_inputs[0])

    def changed_outputs(self) -> list[Tensor | None]:
        """Return each output's change mask of the last frame, `[camera, row, column]`; None if not sparse."""
        return [self._get_change_mask(layer) if layer else None for layer in self.plan.output_layers]

    def count_state_bytes(self) -> int:
        """Return the size of the state that persists between frames, excluding the weights."""
        return self._runner.count_state_bytes()

    @property
    def next_frame_is_dense(self) -> bool:
        """Whether the next call computes every pixel."""
        return self._dense_switch.is_dense or not self._has_previous_frame

    @property
    def is_capturable(self) -> bool:
        """Whether a call can be captured in a CUDA graph: it runs the GPU kernels, not the fp32 fallback."""
        return isinstance(self._runner, CudaRunner) and self._fp32_module is None

    @contextmanager
    def enable_capture(self) -> Iterator[None]:
        """Make calls only enqueue the kernels of the last frame's mode, for capture in a CUDA graph."""
        self._is_capturing = True
        try:
            yield
        finally:
            self._is_capturing = False

    def finish_replayed_frame(self, dense: bool) -> bool:
        """Update the host's state after a captured call has been replayed and has completed.

        Return False if the frame overflowed fp16 and must be computed again.
        """
        assert isinstance(self._runner, CudaRunner)
        return self._finish_frame(self._runner.read_report(dense))

    def __reduce__(self) -> NoReturn:
        raise InputError(
            "A converted network cannot be copied or pickled. Keep its thresholds, and convert again."
        )

    def _get_change_mask(self, layer: EngineLayer) -> Tensor:
        if self.last_frame.dense:
            return torch.ones(layer.shape.mask_shape, dtype=torch.bool, device=self.device)
        return self._runner.get_change_mask(layer)

    def _order_inputs(self, inputs: Sequence[Tensor], named_inputs: dict[str, Tensor]) -> list[Tensor]:
        names = list(inspect.signature(self._module.forward).parameters)[len(inputs) : len(self.inputs)]
        if set(names) != set(named_inputs):
            raise InputError(
                f"This network was converted for {len(self.inputs)} inputs, and takes {names} by name here, "
                f"not {list(named_inputs)}. Other arguments of the module must be fixed before converting."
            )
        return [*inputs, *(named_inputs[name] for name in names)]

    def _copy_inputs(self, inputs: Sequence[Tensor]) -> None:
        if len(inputs) != len(self.inputs):
            raise InputError(
                f"This network was converted for {len(self.inputs)} inputs and got {len(inputs)}."
            )
        for tensor, buffer in zip(inputs, self.inputs, strict=True):
            if tensor is buffer:
                continue
            if not isinstance(tensor, Tensor):
                raise InputError(f"The input must be a torch tensor, not of type {type(tensor).__name__}.")
            for label, attribute in (("shape", "shape"), ("type", "dtype"), ("device", "device")):
                if (actual := getattr(tensor, attribute)) != (expected := getattr(buffer, attribute)):
                    raise InputError(
                        f"The input's {label} is {actual}, but the network was converted for {expected}. "
                        "Pass inputs like the example, or convert again with this one."
                    )
            buffer.copy_(tensor.detach())

    def _finish_frame(self, report: FrameReport) -> bool:
        """Update the state from `report`. Return False if the frame overflowed fp16 and must be rerun."""
        self.last_frame = report
        if self._cameras_to_reset:
            self._cameras_to_reset.clear()
            self._upload_thresholds()
        elif self._has_previous_frame:
            self._dense_switch.update(report)
        self._has_previous_frame = True
        if report.overflowed and all(tensor.isfinite().all() for tensor in self.inputs):
            self._enable_fp32_fallback("A value in this network overflowed fp16")
        return self._fp32_module is None

    def _upload_thresholds(self) -> None:
        thresholds, layers = self._thresholds.apply_scale(self._threshold_scale), self.plan.layers
        table = np.zeros((len(layers), max((layer.shape.camera_count for layer in layers), default=1)))
        for row, layer in zip(table, layers, strict=True):
            value = (
                thresholds.input
                if isinstance(layer, CameraInputLayer)
                else thresholds.layers.get(layer.name, 0)
            )
            row[:] = value
            if self._cameras_to_reset:
                # If the module reshaped the first axis, pixels cannot be attributed to cameras.
                has_camera_axis = layer.shape.camera_count == self.camera_count
                row[list(self._cameras_to_reset) if has_camera_axis else slice(None)] = STORE_ALL
        self._runner.set_thresholds(table, thresholds.dilation, thresholds.refresh_frames)

    def _run_example(self) -> list[Any]:
        outputs, self.last_frame = self._runner.run(dense=True)
        self.reset()
        return outputs

    def _is_close_to_module(self, outputs: list[Any]) -> bool:
        if self.last_frame.overflowed:
            return False
        expected_outputs = pytree.tree_leaves(self._module(*(tensor.clone() for tensor in self.inputs)))
        return not any(
            (actual.float() - expected.float()).norm() > MAX_ROUNDING_ERROR * expected.float().norm()
            for actual, expected in zip(outputs, expected_outputs, strict=True)
            if isinstance(expected, Tensor) and expected.is_floating_point()
        )

    def _enable_fp32_fallback(self, cause: str) -> None:
        warnings.warn(f"{cause}, so it runs densely in fp32 from here on.", RuntimeWarning, stacklevel=4)
        self._fp32_module = deepcopy(self._module).float()

    @torch.no_grad()
    def _run_fp32_fallback(self) -> Any:
        assert self._fp32_module is not None
        return self._fp32_module(
            *(
                tensor.to(torch.float32 if tensor.is_floating_point() else tensor.dtype, copy=True)
                for tensor in self.inputs
            )
        )


def _copy_output(value: Any, node: Any) -> Any:
    """Copy `value` into the dtype and memory format that the original module returns for `node`."""
    if not isinstance(value, Tensor) or not isinstance(node, fx.Node):
        return value
    traced = node.meta["val"]
    channels_last = not traced.is_contiguous() and traced.is_contiguous(memory_format=torch.channels_last)
    memory_format = torch.channels_last if channels_last else torch.contiguous_format
    return value.to(traced.dtype, memory_format=memory_format, copy=True)


def _select_common_device(module: nn.Module, examples: Sequence[Tensor]) -> torch.device:
    device = examples[0].device
    for tensor in (*examples, *module.parameters(), *module.buffers()):
        if tensor.device != device:
            raise InputError(
                f"The example is on the device {device}, and part of the module or another input is on "
                f"{tensor.device}. Move them to one device."
            )
    if any(example.dim() == 0 or example.numel() == 0 for example in examples):
        raise InputError(
            "The example is empty or has no camera axis: its shapes are "
            f"{[tuple(example.shape) for example in examples]}. Give it the shape of a real input."
        )
    return select_device(device)
