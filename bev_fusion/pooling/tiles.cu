// A full pass over the plan. Each warp runs one task and zeroes a subset of the empty cells.
#include "tasks.cuh"

__device__ inline int4 load_empty_cells(const Arguments& args, int batch) {
  if (batch >= args.empty_batch_count) return {};
  return args.empty_cells[batch * ROWS_PER_WARP + get_row_in_warp()];
}

__device__ inline void zero_empty_cells(const Arguments& args, int batch, int4 cells) {
  const float2 zeros[PAIR_COUNT] = {};
  while (batch < args.empty_batch_count) {
#pragma unroll
    for (int i = 0; i < 4; ++i)
      if (get_component(cells, i) != NO_CELL)
        store_row(args.out, get_component(cells, i), args.inputs.channels, zeros, 1);
    batch += gridDim.x * WARPS_PER_BLOCK;
    cells = load_empty_cells(args, batch);
  }
}

extern "C" __global__ void __launch_bounds__(WARPS_PER_BLOCK* WARP_SIZE, RESIDENT_BLOCKS)
    pool_tiles(const Arguments args) {
  const int warp = blockIdx.x * WARPS_PER_BLOCK + get_warp_in_block();
  const bool has_task = blockIdx.x < args.task_block_count;
  // The plan is constant, so it can be loaded before the previous kernel completes.
  const LaneTask lane_task = load_lane_task(args, has_task ? warp : 0);
  const int4 empty_cells = load_empty_cells(args, warp);
  wait_for_previous_kernel();

  Sums sums = {};
  if (has_task) sum_steps(sums, args.inputs, lane_task, ALL_SLOTS);
  zero_empty_cells(args, warp, empty_cells);
  if (blockIdx.x < args.reduction_block_count)
    store_group_sums(args, sums, lane_task, ALL_SLOTS, warp);
  else if (has_task)
    store_warp_sums(args, sums, lane_task, ALL_SLOTS);
}
