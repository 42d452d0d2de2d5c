"""Converts the image network's logits to depth and context, for the pixels that changed."""

import ctypes
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional as F

from delta_perception.cuda import KernelSource, load_kernel
from delta_perception.features import Frustum
from delta_perception.models.lift_splat.config import ModelConfig
from delta_perception.models.lift_splat.encoder import get_layer_dtype

# Lower scores become exactly zero, so that the background never changes. Trained models depend on the value.
SCORE_CUTOFF = 0.04
THREADS_PER_BLOCK = 128


def lift_logits(logits: Tensor, bins: int) -> tuple[Tensor, Tensor]:
    """Convert `logits` `[..., channel]` to the distribution over the first `bins`, and the context."""
    return logits[..., :bins].softmax(-1), (logits[..., bins:].sigmoid() - SCORE_CUTOFF).relu()


def compute_valid_mask(valid_mask: Tensor, frustum: Frustum) -> Tensor:
    """Downsample the images' `valid_mask` to the layer size of `frustum`.

    A layer pixel that is mostly outside the image, or on the robot's body, is invalid.
    """
    return F.adaptive_avg_pool2d(valid_mask.float(), (frustum.rows, frustum.columns)) > 0.5


class _LogitLiftArguments(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("logits", "recomputed", "valid_mask", "depth", "context")),
        *((name, ctypes.c_void_p) for name in ("active", "changed")),
        *((name, ctypes.c_int) for name in ("pixel_count", "pixels_per_camera", "pitch")),
        ("score_cutoff", ctypes.c_float),
    )


def get_lifting_source(config: ModelConfig) -> KernelSource:
    macros = {"BINS": config.depth_bins, "CHANNELS": config.context_channels}
    return KernelSource.from_file(Path(__file__).with_suffix(".cu"), "lift_changes", **macros)


class IncrementalLifter:
    """Holds and updates the layers of a batch of cameras. A pixel with zero context has zero depth."""

    def __init__(self, config: ModelConfig, camera_count: int, device: torch.device) -> None:
        frustum, dtype = config.build_frustum(), get_layer_dtype(device)
        shape = camera_count, frustum.rows, frustum.columns
        self.depth = torch.zeros(camera_count, frustum.bins, *shape[1:], dtype=dtype, device=device)
        self.context = torch.zeros(*shape, config.context_channels, dtype=dtype, device=device)
        self.changed = torch.zeros(shape, dtype=torch.bool, device=device)
        self.valid_mask = torch.ones_like(self.changed)  # invalid pixels get zero context
        self._active, self._all_pixels = torch.zeros_like(self.changed), torch.ones_like(self.changed)
        self._source = get_lifting_source(config)

    def reset(self) -> None:
        """Mark every pixel as changed when it is next recomputed, regardless of its previous value."""
        self._active.fill_(True)

    def __call__(self, output: Tensor, recomputed: Tensor | None) -> None:
        """Update the layers from `output`, `[camera, channel, row, column]`.

        `recomputed` is bool `[camera, row, column]`, or None for all pixels.
        """
        logits = output.permute(0, 2, 3, 1)
        recomputed = self._all_pixels if recomputed is None else recomputed
        if logits.is_cuda:
            self._launch_kernel(
                logits if logits.dtype == torch.float16 else logits.half().contiguous(), recomputed
            )
            return
        pixels = recomputed.nonzero(as_tuple=True)
        depth, context = lift_logits(logits[pixels], self.depth.shape[1])
        context = context.nan_to_num_() * self.valid_mask[pixels][:, None]
        active = context.any(1)
        self.changed.zero_()[pixels] = active | self._active[pixels]
        self._active[pixels], self.context[pixels] = active, context
        self.depth.permute(0, 2, 3, 1)[pixels] = torch.where(active[:, None], depth, 0)

    def _launch_kernel(self, logits: Tensor, recomputed: Tensor) -> None:
        tensors = logits, recomputed, self.valid_mask, self.depth, self.context, self._active, self.changed
        pixel_count = self.changed.numel()
        arguments = _LogitLiftArguments(
            *(tensor.data_ptr() for tensor in tensors),
            pixel_count,
            pixel_count // len(logits),
            logits.stride(2),
            SCORE_CUTOFF,
        )
        load_kernel(self._source, logits.device).launch(
            -(-pixel_count // THREADS_PER_BLOCK), THREADS_PER_BLOCK, arguments
        )
