"""Decodes the plan as the kernels do, so that it is also tested without a GPU."""

import pytest
import torch

from bev_fusion.pooling import plan as layout
from bev_fusion.pooling.plan import PoolingPlan
from test.bev_fusion.pooling.maps import MAP_FACTORIES, make_random_map


def decode_points(plan, scatter_map):
    """Return the sorted (depth, pixel, cell) indices of every point that a task gathers."""
    bins = (
        plan.steps[:, layout.STEP_BINS_OFFSET : layout.STEP_SLOT_MASKS_OFFSET]
        .view(torch.uint8)
        .unflatten(1, (16, 16))
    )
    steps, slots, columns = (bins != layout.NO_POINT).nonzero().unbind(1)
    tasks = steps // plan.steps_per_task
    assert (steps % plan.steps_per_task < plan.tasks[tasks, layout.SLOTS_PER_TILE]).all()
    depths = plan.steps[steps, layout.STEP_BASES_OFFSET + columns]
    depths += bins[steps, slots, columns].int() * scatter_map.bin_stride
    return sorted(torch.stack([depths, plan.steps[steps, columns], plan.tasks[tasks, slots]], 1).tolist())


@pytest.mark.parametrize("name", MAP_FACTORIES)
def test_every_point_is_gathered_once_and_every_other_cell_is_zeroed(device, name):
    scatter_map = MAP_FACTORIES[name]().to(device)
    plan = scatter_map.get_cached(PoolingPlan)
    assert decode_points(plan, scatter_map) == sorted(torch.stack(scatter_map.arrays[:3], 1).tolist())
    empty_cells = set(range(scatter_map.cell_count)) - set(scatter_map.ranks_bev.tolist())
    assert plan.empty_cells[plan.empty_cells != layout.NO_CELL].tolist() == sorted(empty_cells)


def test_long_interval_is_split_into_balanced_tasks():
    plan = PoolingPlan(make_random_map(100_000, cell_count=1))
    step_counts = plan.tasks[:, layout.SLOTS_PER_TILE]
    assert plan.split_block_count == plan.task_block_count > 50
    assert step_counts.max() <= layout.MAX_TASK_STEPS
    assert step_counts.max() - step_counts.min() <= 1


@pytest.mark.parametrize("cell_count", [1, 100, None])
def test_plan_size_is_at_most_linear_in_point_count(cell_count):
    small_plan_bytes, large_plan_bytes = (
        PoolingPlan(make_random_map(point_count, cell_count, bev_shape=(1, 1, 300, 300))).steps.nbytes
        for point_count in (5000, 50_000)
    )
    assert large_plan_bytes <= 10 * small_plan_bytes <= 250 * 50_000
