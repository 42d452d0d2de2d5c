// A warp runs one task of the plan (plan.py): a subset of one tile's steps.
//
// A group of 1, 2, 4 or WARPS_PER_BLOCK adjacent warps owns a tile, reduces its sums through shared memory in
// a fixed order, and writes each cell once. A tile with too many steps for one block is divided into splits,
// one block each, which write float32 partial sums for `reduce_splits` to add.
#pragma once
#include "steps.cuh"

constexpr int RESIDENT_BLOCKS = 2;  // allows 128 registers; with fewer, the sums spill
constexpr int NO_CELL = -1;
constexpr int SLOTS_PER_LANE = 4;
constexpr u32 ALL_SLOTS = (1 << SLOTS_PER_TILE) - 1;

struct alignas(32) Task {
  int cells[SLOTS_PER_TILE];
  int step_count, group_size;
};

struct Arguments {
  Inputs inputs;
  Output* out;
  float* partial_sums;  // [split, slot, channel]
  const u8* changed_pixels;
  bool* changed_cells;  // padded to `mask_vector_count` * 16 bytes
  u16* changed_slots;   // [task], a bit for each slot of its tile
  u8* changed_tasks;    // [block of tasks], a bit for each task; zero-padded to a multiple of CHUNK_BYTES
  const Task* tasks;
  const Step* steps;        // [task, steps_per_task]
  const int4* empty_cells;  // [empty_batch_count, ROWS_PER_WARP], padded with NO_CELL
  const int* split_starts;  // [number of split tiles + 1]
  // The blocks of tasks are sorted, so each count is the length of a prefix: the splits, the blocks with long
  // tasks, the blocks with multi-warp groups, and all blocks.
  int split_block_count, long_block_count, reduction_block_count, task_block_count;
  int steps_per_task, empty_batch_count, reduction_lane_count, mask_vector_count;
  float scale;
};

// The task data that a lane needs before it can gather operands, loaded together.
struct LaneTask {
  const Step* steps;
  Indices first_indices;
  int4 cells;  // the cell index of each of the lane's slots
  int step_count, group_size;
};

__device__ inline int get_warp_in_block() { return threadIdx.x / WARP_SIZE; }
__device__ inline int get_slot(int lane_slot) {
  return lane_slot / 2 * 8 + 2 * get_row_in_warp() + lane_slot % 2;
}
__device__ inline const Step* get_steps(const Arguments& args, int task) {
  return offset_pointer(args.steps, task, args.steps_per_task * sizeof(Step));
}

__device__ inline LaneTask load_lane_task(const Arguments& args, int task_index) {
  const Task& task = args.tasks[task_index];
  const Step* const steps = get_steps(args, task_index);
  const Indices indices = load_indices(steps[0]);
  const int2 low = *reinterpret_cast<const int2*>(&task.cells[get_slot(0)]);
  const int2 high = *reinterpret_cast<const int2*>(&task.cells[get_slot(2)]);
  return {steps, indices, make_int4(low.x, low.y, high.x, high.y), task.step_count, task.group_size};
}

// Only the sums of the slots in `slot_mask` are complete. Skipping the other slots leaves them bit-identical.
__device__ inline void sum_steps(Sums& sums, const Inputs& inputs, const LaneTask& lane_task, u32 slot_mask) {
  Indices indices = lane_task.first_indices;
#pragma unroll 1
  for (int next_step = 1; next_step <= lane_task.step_count; ++next_step) {
    if (slot_mask != ALL_SLOTS) {
#pragma unroll
      for (int half = 0; half < SLOT_HALVES; ++half)
        if (!(slot_mask >> get_gathered_slot(half) & 1)) indices.bins[half] = ~0u;
    }
    Operands operands;
    gather_operands(operands, inputs, indices);
    if (next_step < lane_task.step_count) indices = load_indices(lane_task.steps[next_step]);
    accumulate_products(sums, operands);
  }
  if (has_non_finite_sum(sums))
    recompute_non_finite_sums(sums, inputs, lane_task.steps, lane_task.step_count);
}

__device__ inline float2 get_pair_sum(const Sums& sums, int lane_slot, int pair) {
  const float2 first = sums.first[lane_slot / 2][pair], second = sums.second[lane_slot / 2][pair];
  return lane_slot % 2 ? make_float2(first.y, second.y) : make_float2(first.x, second.x);
}

__device__ inline void store_partial_sums(const Arguments& args, int split, int slot,
                                          const float2 (&row)[PAIR_COUNT]) {
  const int channels = args.inputs.channels;
  float* const sums = args.partial_sums + (u64(split) * SLOTS_PER_TILE + slot) * channels;
#pragma unroll
  for (int pair = 0; pair < PAIR_COUNT; ++pair) {
    if (is_in_row(get_channel(pair), channels)) sums[get_channel(pair)] = row[pair].x;
    if (is_in_row(get_channel(pair) + 1, channels)) sums[get_channel(pair) + 1] = row[pair].y;
  }
}

__device__ inline bool is_slot_selected(const LaneTask& lane_task, int lane_slot, u32 slot_mask) {
  return get_component(lane_task.cells, lane_slot) != NO_CELL &&
         (slot_mask == ALL_SLOTS || slot_mask >> get_slot(lane_slot) & 1);
}

__device__ inline void store_warp_sums(const Arguments& args, const Sums& sums, const LaneTask& lane_task,
                                       u32 slot_mask) {
#pragma unroll
  for (int lane_slot = 0; lane_slot < SLOTS_PER_LANE; ++lane_slot) {
    float2 row[PAIR_COUNT];
#pragma unroll
    for (int pair = 0; pair < PAIR_COUNT; ++pair) row[pair] = get_pair_sum(sums, lane_slot, pair);
    if (is_slot_selected(lane_task, lane_slot, slot_mask))
      store_row(args.out, get_component(lane_task.cells, lane_slot), args.inputs.channels, row, args.scale);
  }
}

// Contains a barrier, so every warp of the block must call it.
__device__ inline void store_group_sums(const Arguments& args, const Sums& sums, const LaneTask& lane_task,
                                        u32 slot_mask, int task) {
  __shared__ float2 warp_sums[WARPS_PER_BLOCK][SLOTS_PER_LANE][PAIR_COUNT][WARP_SIZE];
#pragma unroll
  for (int lane_slot = 0; lane_slot < SLOTS_PER_LANE; ++lane_slot)
#pragma unroll
    for (int pair = 0; pair < PAIR_COUNT; ++pair)
      warp_sums[get_warp_in_block()][lane_slot][pair][get_lane_index()] = get_pair_sum(sums, lane_slot, pair);
  __syncthreads();
  const int leader = get_warp_in_block() & -lane_task.group_size;
  for (int lane_slot = get_warp_in_block() - leader; lane_slot < SLOTS_PER_LANE;
       lane_slot += lane_task.group_size) {
    if (!is_slot_selected(lane_task, lane_slot, slot_mask)) continue;
    float2 row[PAIR_COUNT] = {};
#pragma unroll 2
    for (int warp = leader; warp < leader + lane_task.group_size; ++warp)
#pragma unroll
      for (int pair = 0; pair < PAIR_COUNT; ++pair) {
        const float2 partial_sum = warp_sums[warp][lane_slot][pair][get_lane_index()];
        row[pair].x += partial_sum.x, row[pair].y += partial_sum.y;
      }
    if (task / WARPS_PER_BLOCK < args.split_block_count)
      store_partial_sums(args, task / WARPS_PER_BLOCK, get_slot(lane_slot), row);
    else
      store_row(args.out, get_component(lane_task.cells, lane_slot), args.inputs.channels, row, args.scale);
  }
}

// Adds the partial sums of split tiles. `reduction_lane_count` adjacent lanes own one channel of one cell.
extern "C" __global__ void reduce_splits(const Arguments args) {
  const int channels = args.inputs.channels, lane_count = args.reduction_lane_count;
  const int tile = blockIdx.x / SLOTS_PER_TILE, slot = blockIdx.x % SLOTS_PER_TILE;
  const int start = args.split_starts[tile], end = args.split_starts[tile + 1];
  const int cell = args.tasks[start * WARPS_PER_BLOCK].cells[slot];
  wait_for_previous_kernel();
  if (cell == NO_CELL) return;
  if (args.changed_slots) {
    u32 slots = 0;
    for (int split = start + get_lane_index(); split < end; split += WARP_SIZE)
      slots |= args.changed_slots[split * WARPS_PER_BLOCK];
    const bool changed = __any_sync(ALL_LANES, slots >> slot & 1);
    if (blockIdx.y == 0 && threadIdx.x == 0) args.changed_cells[cell] = changed;
    if (!changed) return;
  }
  const int channel = (blockIdx.y * blockDim.x + threadIdx.x) / lane_count, lane = threadIdx.x % lane_count;
  float sum = 0;
  if (channel < channels) {
#pragma unroll 8
    for (int split = start + lane; split < end; split += lane_count)
      sum += args.partial_sums[(u64(split) * SLOTS_PER_TILE + slot) * channels + channel];
  }
  for (int distance = 1; distance < lane_count; distance *= 2)
    sum += __shfl_xor_sync(ALL_LANES, sum, distance);
  if (channel < channels && lane == 0)
    args.out[u64(cell) * channels + channel] = narrow_element(sum * args.scale);
}
