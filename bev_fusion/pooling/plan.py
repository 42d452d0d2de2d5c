"""Partitions a map into balanced tasks for the kernels of tasks.cuh.

The same pixels contribute to all cells along one ray. Sixteen such cells form a tile, which is a small dense
matrix product: each contributing pixel is a column, and sixteen columns are a step. A tile's steps are
distributed over enough warps to keep each warp's task short.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from bev_fusion.pooling.points import ScatterPoints, compute_offsets

# These mirror steps.cuh, tasks.cuh and changes.cu. Sizes and offsets are in int32 words.
SLOTS_PER_TILE = COLUMNS_PER_STEP = 16
NO_CELL, NO_POINT = -1, 0xFF
TASK_WORDS = 24
STEP_WORDS, STEP_BASES_OFFSET, STEP_BINS_OFFSET, STEP_SLOT_MASKS_OFFSET = 104, 16, 32, 96
WARPS_PER_BLOCK = 8
SHORT_TASK_STEPS, MAX_TASK_STEPS = 4, 8

# Use the shortest tasks that fit a large GPU in one wave. Beyond that, longer tasks need fewer reductions.
TASK_STEP_CANDIDATES, RESIDENT_WARPS = (2, 3, 4), 2048
# A block takes tiles from this many neighbouring image columns, whose depths share cache sectors.
NEIGHBOUR_COLUMN_COUNT = 8


class PoolingPlan:
    """The task and step tables of a map. They are independent of the device, dtype and channel count."""

    def __init__(self, points: ScatterPoints) -> None:
        intervals = torch.repeat_interleave(points.interval_lengths.long(), output_size=points.point_count)
        order, locality_keys = _sort_cells_along_rays(points, intervals)
        cells = points.ranks_bev[points.interval_starts]
        tile_cells = _build_batches(cells[order])
        sorted_positions = _invert_permutation(order)[intervals]
        tiles, slots = sorted_positions // SLOTS_PER_TILE, sorted_positions % SLOTS_PER_TILE

        bins = points.compute_bin_indices(points.ranks_depth) % NO_POINT
        depth_bases = points.ranks_depth - bins * points.bin_stride
        columns, column_counts = _assign_columns(
            points.ranks_feat, depth_bases, tiles, slots, len(tile_cells)
        )
        first_tasks, warp_counts = self._assign_tasks(
            _divide_ceil(column_counts, COLUMNS_PER_STEP), tile_cells, locality_keys
        )

        # A tile's steps are assigned to its warps round-robin. Each load of a warp reads 4 adjacent columns.
        steps, warp_counts = columns // COLUMNS_PER_STEP, warp_counts[tiles]
        steps = (first_tasks[tiles] + steps % warp_counts) * self.steps_per_task + steps // warp_counts
        columns = columns % 4 * 4 + columns // 4 % 4
        self.steps = self._build_step_table(steps, columns, slots, points.ranks_feat, depth_bases, bins)

        is_empty = torch.ones(points.cell_count, dtype=torch.bool, device=points.device)
        is_empty[cells] = False
        self.empty_cells = _build_batches(is_empty.nonzero().squeeze(1).int())
        self.step_count = int(self.tasks[:, SLOTS_PER_TILE].sum())

    def _assign_tasks(
        self, step_counts: Tensor, tile_cells: Tensor, locality_keys: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return each tile's first task and warp count: a power of two, or several full blocks."""
        for task_steps in TASK_STEP_CANDIDATES:
            warp_counts = torch.ones_like(step_counts)
            for _ in range(WARPS_PER_BLOCK.bit_length() - 1):
                warp_counts *= 1 + (step_counts > warp_counts * task_steps)
            if warp_counts.sum() <= RESIDENT_WARPS:
                break
        split_counts = _divide_ceil(step_counts, WARPS_PER_BLOCK * MAX_TASK_STEPS)
        warp_counts = torch.where(split_counts > 1, split_counts * WARPS_PER_BLOCK, warp_counts)

        # In descending order, every group lies within one block and the longest tasks start first.
        lengths = _divide_ceil(step_counts, warp_counts)
        order = ((warp_counts * (MAX_TASK_STEPS + 1) + lengths) << 31 | locality_keys).argsort(
            descending=True, stable=True
        )
        first_tasks = compute_offsets(warp_counts[order])[_invert_permutation(order)]
        tiles = order.repeat_interleave(warp_counts[order])
        warp_indices = torch.arange(len(tiles), device=tiles.device) - first_tasks[tiles]

        self.task_block_count = max(1, -(-len(tiles) // WARPS_PER_BLOCK))
        self.tasks = tile_cells.new_zeros(self.task_block_count * WARPS_PER_BLOCK, TASK_WORDS)
        cells, task_step_counts, group_sizes = (
            self.tasks[:, :SLOTS_PER_TILE],
            self.tasks[:, SLOTS_PER_TILE],
            self.tasks[:, SLOTS_PER_TILE + 1],
        )
        cells[: len(tiles)], cells[len(tiles) :] = tile_cells[tiles], NO_CELL
        task_step_counts[: len(tiles)] = _divide_ceil(step_counts[tiles] - warp_indices, warp_counts[tiles])
        group_sizes[: len(tiles)], group_sizes[len(tiles) :] = (
            warp_counts[tiles].clamp(max=WARPS_PER_BLOCK),
            1,
        )

        self.long_block_count = _count_prefix_blocks(task_step_counts > SHORT_TASK_STEPS)
        self.steps_per_task = MAX_TASK_STEPS if self.long_block_count else SHORT_TASK_STEPS
        self.reduction_block_count = _count_prefix_blocks(group_sizes > 1)
        sorted_split_counts = split_counts[order][split_counts[order] > 1]
        self.split_starts = F.pad(sorted_split_counts.cumsum(0), (1, 0)).int()
        self.split_block_count = int(self.split_starts[-1])
        self.max_split_count = int(sorted_split_counts[0]) if len(sorted_split_counts) else 1
        return first_tasks, warp_counts

    def _build_step_table(
        self, steps: Tensor, columns: Tensor, slots: Tensor, pixels: Tensor, depth_bases: Tensor, bins: Tensor
    ) -> Tensor:
        """Build the step table from per-point arrays. An unused column reads pixel 0 and has no point."""
        table = pixels.new_zeros(len(self.tasks) * self.steps_per_task, STEP_WORDS)
        table[steps, columns] = pixels
        table[steps, STEP_BASES_OFFSET + columns] = depth_bases
        table_bins = (
            table[:, STEP_BINS_OFFSET:STEP_SLOT_MASKS_OFFSET]
            .view(torch.uint8)
            .unflatten(1, (SLOTS_PER_TILE, COLUMNS_PER_STEP))
        )
        table_bins.fill_(NO_POINT)[steps, slots, columns] = bins.to(torch.uint8)
        slot_masks = table[:, STEP_SLOT_MASKS_OFFSET:].view(torch.int16)
        for slot in range(SLOTS_PER_TILE):
            slot_masks |= (table_bins[:, slot] != NO_POINT).short() << slot
        return table


def _sort_cells_along_rays(points: ScatterPoints, intervals: Tensor) -> tuple[Tensor, Tensor]:
    """Return the order of the intervals, and a sort key per tile that groups adjacent depth values.

    Intervals are sorted by the image column of their median point, then by its depth bin, ascending in even
    columns and descending in odd columns.
    """
    rows, width = points.pixel_shape[2:]
    pixels = points.ranks_feat.long()
    positions = (pixels // points.bin_stride * width + pixels % width) * points.bin_count
    positions += points.compute_bin_indices(points.ranks_depth)
    position_count = points.depth_count // rows
    medians = (
        (intervals * position_count + positions)
        .sort()
        .values[points.interval_starts + points.interval_lengths // 2]
    )
    image_columns, bins = medians % position_count // points.bin_count, medians % points.bin_count
    serpentine_bins = torch.where(image_columns % 2 == 0, bins, points.bin_count - 1 - bins)
    order = (image_columns * points.bin_count + serpentine_bins).argsort(stable=True)
    median_intervals = order[
        (torch.arange(0, len(order), SLOTS_PER_TILE, device=order.device) + SLOTS_PER_TILE // 2).clamp(
            max=len(order) - 1
        )
    ]
    return order, image_columns[median_intervals] // NEIGHBOUR_COLUMN_COUNT * points.bin_count + bins[
        median_intervals
    ]


def _assign_columns(
    pixels: Tensor, depth_bases: Tensor, tiles: Tensor, slots: Tensor, tile_count: int
) -> tuple[Tensor, Tensor]:
    """Return each point's column in its tile, and each tile's column count.

    Points share a column if they share a pixel and an entry of `depth_bases`, the index from which their
    depth bins are counted. A pixel with several points in one cell gets one column per point.
    """
    sources = (pixels.long() << 31 | depth_bases).unique(return_inverse=True)[1]
    keys, order = (tiles << 31 | sources).sort(stable=True)
    keys, groups = keys.unique_consecutive(return_inverse=True)
    # The sort was stable, so a group's points in one cell are still contiguous.
    _, runs, run_lengths = (groups * SLOTS_PER_TILE + slots[order]).unique_consecutive(True, True)
    duplicate_indices = torch.arange(len(runs), device=runs.device) - compute_offsets(run_lengths)[runs]
    widths = torch.zeros_like(keys).scatter_reduce_(0, groups, duplicate_indices + 1, "amax")
    group_tiles = keys >> 31
    column_counts = keys.new_zeros(tile_count).index_add_(0, group_tiles, widths)
    first_columns = compute_offsets(widths) - compute_offsets(column_counts)[group_tiles]
    return torch.empty_like(order).index_copy_(
        0, order, first_columns[groups] + duplicate_indices
    ), column_counts


def _count_prefix_blocks(task_mask: Tensor) -> int:
    """Return the number of blocks up to and including the last task selected by `task_mask`."""
    tasks = task_mask.nonzero()
    return int(tasks[-1]) // WARPS_PER_BLOCK + 1 if len(tasks) else 0


def _build_batches(cells: Tensor) -> Tensor:
    return F.pad(cells, (0, -len(cells) % SLOTS_PER_TILE), value=NO_CELL).view(-1, SLOTS_PER_TILE)


def _invert_permutation(order: Tensor) -> Tensor:
    return torch.empty_like(order).index_copy_(0, order, torch.arange(len(order), device=order.device))


def _divide_ceil(dividend: Tensor, divisor: Tensor | int) -> Tensor:
    return (dividend + divisor - 1) // divisor
