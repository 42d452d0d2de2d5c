"""Launches `camera_input.cu`."""

from ctypes import Structure, c_float, c_int, c_void_p

import torch
from torch import Tensor

from delta_perception.cuda import KernelSource, load_kernels
from delta_perception.engine import thresholds
from delta_perception.engine.cuda.arguments import (
    KERNEL_DIRECTORY,
    WARP_SIZE,
    GridDivisors,
    declare_fields,
    divide_round_up,
    get_address,
)
from delta_perception.engine.cuda.state import DeviceState
from delta_perception.engine.layers import CameraInputLayer
from delta_perception.engine.runner import SEGMENT_PIXELS

THREADS_PER_BLOCK = 256
ROWS_PER_WARP = 4
SEGMENTS_PER_BLOCK = 128


class _CameraInputArguments(Structure):
    _fields_ = declare_fields(
        **dict.fromkeys(
            (
                "frames",
                "state",
                "relative_thresholds",
                "thresholds",
                "over_threshold",
                "difference_mask",
                "change_mask",
            ),
            c_void_p,
        ),
        moving_segments=c_void_p,
        frame=c_void_p,
        strides=c_int * 4,
        scale=c_float * CameraInputLayer.MAX_CHANNELS,
        bias=c_float * CameraInputLayer.MAX_CHANNELS,
        segments=GridDivisors,
        warps=GridDivisors,
        **dict.fromkeys(("camera_count", "height", "width", "state_channel_count", "store_all"), c_int),
    )


def get_camera_input_sources(channels: int, dtype: torch.dtype) -> list[KernelSource]:
    macros = {
        "CHANNELS": channels,
        "VALUE_BYTES": dtype.itemsize,
        "SAMPLES_PER_AXIS": thresholds.SAMPLES_PER_AXIS,
        "NOISE_BASELINE_COLUMNS": thresholds.NOISE_BASELINE_COLUMNS,
        "NOISE_STEPS": thresholds.NOISE_STEPS,
        "THRESHOLD_PER_NOISE_PERCENT": round(100 * thresholds.THRESHOLD_PER_NOISE),
    }
    return [
        KernelSource.from_file(KERNEL_DIRECTORY / "camera_input.cu", name, **macros)
        for name in ("compute_thresholds", "detect_changes", "store_changed_pixels")
    ]


class CudaChangeDetector:
    """Detects and stores the changed pixels of a camera input.

    `change_bitmask` has one bit per pixel, set if the last sparse frame stored the pixel.
    """

    def __init__(
        self, layer: CameraInputLayer, frames: Tensor, state: DeviceState, moving_segments: Tensor
    ) -> None:
        camera_count, channels, height, width = self._shape = layer.shape
        self._kernels = load_kernels(get_camera_input_sources(channels, frames.dtype), state.device)
        self._masks = state.allocate_zeros(3, camera_count, height, divide_round_up(width, SEGMENT_PIXELS))
        self._thresholds = state.allocate_zeros(camera_count, dtype=torch.float32)
        self.change_bitmask = self._masks[2]
        self.segment_count = self.change_bitmask.numel()
        warps = divide_round_up(height, ROWS_PER_WARP), self.change_bitmask.shape[2]
        self._block_count = divide_round_up(camera_count * warps[0] * warps[1] * WARP_SIZE, THREADS_PER_BLOCK)
        tensors = (frames, state.rows[layer], state.thresholds[layer], self._thresholds, *self._masks)
        self._arguments = _CameraInputArguments(
            *map(get_address, (*tensors, moving_segments, state.frame)),
            frames.permute(layer.axis_order).stride(),
            tuple(layer.scale.tolist()),
            tuple(layer.bias.tolist()),
            GridDivisors.from_size(*self.change_bitmask.shape[1:]),
            GridDivisors.from_size(*warps),
            camera_count,
            height,
            width,
            state.get_channel_count(layer),
        )

    def launch(self, dense: bool, overlap: bool) -> None:
        compute_thresholds, detect_changes, store_changed_pixels = self._kernels
        self._arguments.store_all = dense
        compute_thresholds.launch(
            self._shape.camera_count, thresholds.SAMPLES_PER_AXIS**2, self._arguments, overlap=overlap
        )
        detect_changes.launch(self._block_count, THREADS_PER_BLOCK, self._arguments, overlap=True)
        if not dense:
            store_changed_pixels.launch(
                divide_round_up(self.segment_count, SEGMENTS_PER_BLOCK),
                THREADS_PER_BLOCK,
                self._arguments,
                overlap=True,
            )

    def get_change_mask(self) -> Tensor:
        bits = torch.arange(SEGMENT_PIXELS, dtype=torch.int32, device=self.change_bitmask.device)
        return (self.change_bitmask[..., None] >> bits & 1).bool().flatten(2)[..., : self._shape.width]

    def count_state_bytes(self) -> int:
        return self._masks.nbytes
