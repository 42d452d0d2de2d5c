"""Launches the passes that use a PoolingPlan: tiles.cu for all cells, changes.cu for the changed cells."""

import ctypes
from functools import cache
from typing import Literal

import torch
from torch import Tensor

from bev_fusion.pooling.plan import SLOTS_PER_TILE, STEP_WORDS, WARPS_PER_BLOCK, PoolingPlan
from bev_fusion.pooling.points import ScatterPoints
from bev_fusion.pooling.variants import (
    KernelVariant,
    load_variant_kernel,
    select_general_variant,
    select_variant,
)

# `general` is one slower kernel for every channel count, so a new count needs no compilation.
KernelChoice = Literal["auto", "resident", "streaming", "general"]

THREADS_PER_BLOCK = WARPS_PER_BLOCK * 32
EMPTY_BATCHES_PER_WARP = 4
REDUCTION_THREADS, SPLITS_PER_LANE = 128, 8
CHUNK_BYTES = 1024
FIND_CHANGES_WARPS, MASK_VECTORS_PER_WARP = 4, 128


class TiledPassArguments(ctypes.Structure):
    """Mirrors `Arguments` in tasks.cuh."""

    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("depth", "feat")),
        *((name, ctypes.c_int) for name in ("channels", "bin_stride")),
        *((name, ctypes.c_void_p) for name in ("out", "partial_sums", "changed_pixels", "changed_cells")),
        *((name, ctypes.c_void_p) for name in ("changed_slots", "changed_tasks")),
        *((name, ctypes.c_void_p) for name in ("tasks", "steps", "empty_cells", "split_starts")),
        *((name, ctypes.c_int) for name in ("split_block_count", "long_block_count")),
        *((name, ctypes.c_int) for name in ("reduction_block_count", "task_block_count", "steps_per_task")),
        *((name, ctypes.c_int) for name in ("empty_batch_count", "reduction_lane_count")),
        ("mask_vector_count", ctypes.c_int),
        ("scale", ctypes.c_float),
    )


class ChangeMasks:
    """The masks of the changed cells, tile slots (a tile's cells) and tasks in an incremental pass."""

    def __init__(self, points: ScatterPoints) -> None:
        plan, device = points.get_cached(PoolingPlan), points.device
        self.vector_count = -(-points.cell_count // 16)
        cells = torch.empty(16 * self.vector_count, dtype=torch.bool, device=device)
        self.cells = cells[: points.cell_count].view(points.bev_shape)
        self.slots = torch.empty(len(plan.tasks), dtype=torch.int16, device=device)
        self.tasks = torch.zeros(
            -(-plan.task_block_count // CHUNK_BYTES) * CHUNK_BYTES, dtype=torch.uint8, device=device
        )


class TiledPass:
    """Launches the tiled kernels for one map, and holds the arguments common to all its launches."""

    def __init__(self, points: ScatterPoints) -> None:
        self._plan = plan = points.get_cached(PoolingPlan)
        self._device = points.device
        self._plan_bytes = 4 * plan.step_count * STEP_WORDS + plan.tasks.nbytes
        zeroing_block_count = -(-len(plan.empty_cells) // (EMPTY_BATCHES_PER_WARP * WARPS_PER_BLOCK))
        self._block_count = max(plan.task_block_count, zeroing_block_count)
        self._arguments = TiledPassArguments(
            bin_stride=points.bin_stride,
            tasks=plan.tasks.data_ptr(),
            steps=plan.steps.data_ptr(),
            empty_cells=plan.empty_cells.data_ptr(),
            split_starts=plan.split_starts.data_ptr(),
            split_block_count=plan.split_block_count,
            long_block_count=plan.long_block_count,
            reduction_block_count=plan.reduction_block_count,
            task_block_count=plan.task_block_count,
            steps_per_task=plan.steps_per_task,
            empty_batch_count=len(plan.empty_cells),
            reduction_lane_count=min(32, 1 << (plan.max_split_count // SPLITS_PER_LANE).bit_length()),
        )

    def allocate_partial_sums(self, channels: int) -> Tensor | None:
        """Allocate the partial sums, `[split, slot, channel]`, of tiles that span several thread blocks.

        Return None if there is no such tile.
        """
        if not self._plan.split_block_count:
            return None
        return torch.empty(
            (self._plan.split_block_count, SLOTS_PER_TILE, channels), dtype=torch.float32, device=self._device
        )

    def select_kernel(self, depth: Tensor, feat: Tensor, out: Tensor) -> KernelChoice:
        working_set_bytes = self._plan_bytes + depth.nbytes + feat.nbytes + out.nbytes
        return "resident" if working_set_bytes <= _get_l2_cache_bytes(self._device) else "streaming"

    def pool_all_cells(
        self,
        depth: Tensor,
        feat: Tensor,
        out: Tensor,
        partial_sums: Tensor | None,
        scale: float,
        kernel: KernelChoice,
    ) -> None:
        depth, feat = depth.contiguous(), feat.contiguous()
        arguments, variant, channel_tile_count = self._prepare_launch(
            depth, feat, out, partial_sums, scale, kernel
        )
        load_variant_kernel("pool_tiles", variant, self._device).launch(
            (self._block_count, channel_tile_count), THREADS_PER_BLOCK, arguments, overlap=True
        )
        self._reduce_splits(arguments, variant)

    def pool_changed_cells(
        self,
        depth: Tensor,
        feat: Tensor,
        out: Tensor,
        partial_sums: Tensor | None,
        scale: float,
        kernel: KernelChoice,
        changed: Tensor,
        masks: ChangeMasks,
    ) -> None:
        """Update the changed cells. `out` and `partial_sums` must hold the previous pass's results."""
        depth, feat, changed = depth.contiguous(), feat.contiguous(), changed.contiguous()
        arguments, variant, channel_tile_count = self._prepare_launch(
            depth, feat, out, partial_sums, scale, kernel
        )
        arguments.changed_pixels, arguments.changed_cells = changed.data_ptr(), masks.cells.data_ptr()
        arguments.changed_slots, arguments.changed_tasks = masks.slots.data_ptr(), masks.tasks.data_ptr()
        arguments.mask_vector_count, block_count = masks.vector_count, self._plan.task_block_count
        warp_count = max(block_count, masks.vector_count // MASK_VECTORS_PER_WARP)
        find_changes = load_variant_kernel("find_changes", variant, self._device)
        find_changes.launch(
            -(-warp_count // FIND_CHANGES_WARPS), FIND_CHANGES_WARPS * 32, arguments, overlap=True
        )
        grid = (
            min(block_count, max(1, _count_resident_blocks(variant, self._device) // channel_tile_count)),
            channel_tile_count,
        )
        load_variant_kernel("pool_changes", variant, self._device).launch(
            grid, THREADS_PER_BLOCK, arguments, overlap=True
        )
        self._reduce_splits(arguments, variant)

    def _prepare_launch(
        self,
        depth: Tensor,
        feat: Tensor,
        out: Tensor,
        partial_sums: Tensor | None,
        scale: float,
        kernel: KernelChoice,
    ) -> tuple[TiledPassArguments, KernelVariant, int]:
        arguments = TiledPassArguments.from_buffer_copy(self._arguments)
        arguments.depth, arguments.feat, arguments.out = depth.data_ptr(), feat.data_ptr(), out.data_ptr()
        arguments.channels, arguments.scale = feat.shape[-1], scale
        if partial_sums is not None:
            arguments.partial_sums = partial_sums.data_ptr()
        if kernel == "general":
            return arguments, *select_general_variant(feat)
        streaming = (self.select_kernel(depth, feat, out) if kernel == "auto" else kernel) == "streaming"
        return arguments, *select_variant(feat, streaming=streaming)

    def _reduce_splits(self, arguments: TiledPassArguments, variant: KernelVariant) -> None:
        if self._plan.split_block_count:
            cell_count = (len(self._plan.split_starts) - 1) * SLOTS_PER_TILE
            grid = (cell_count, -(-arguments.channels * arguments.reduction_lane_count // REDUCTION_THREADS))
            load_variant_kernel("reduce_splits", variant, self._device).launch(
                grid, REDUCTION_THREADS, arguments, overlap=True
            )


@cache
def _get_l2_cache_bytes(device: torch.device) -> int:
    size: int = torch.cuda.get_device_properties(device).L2_cache_size
    return size


@cache
def _count_resident_blocks(variant: KernelVariant, device: torch.device) -> int:
    return load_variant_kernel("pool_changes", variant, device).count_resident_blocks(THREADS_PER_BLOCK)
