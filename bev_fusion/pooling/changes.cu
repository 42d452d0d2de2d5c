// An incremental pass. `find_changes` marks the slots that a changed pixel contributes to, and their tasks.
// `pool_changes` then runs only those tasks, compacted into the minimum number of blocks. All tasks of a
// group are marked together and larger groups come first, so each group still lies within one block.
#include "tasks.cuh"

constexpr int SHORT_TASK_STEPS = 4, MAX_TASK_STEPS = 8;  // the two possible values of steps_per_task
constexpr int CHUNK_BYTES = 1024, BYTES_PER_LANE = CHUNK_BYTES / WARP_SIZE;

constexpr int LANES_PER_TASK = WARP_SIZE / WARPS_PER_BLOCK;
static_assert(LANES_PER_TASK * COLUMNS_PER_LANE == COLUMNS_PER_STEP && WARPS_PER_BLOCK == 8,
              "a byte marks a block's tasks");

// Returns the mask of the slots that changed pixels contribute to through this lane's columns.
// The loads from each array are issued together, so that their latencies overlap.
template <int STEPS>
__device__ inline u32 find_changed_slots(const Arguments& args, const Step* steps) {
  const int first_column = get_lane_index() % LANES_PER_TASK * COLUMNS_PER_LANE;
  int4 pixels[STEPS];
  int2 slots[STEPS];
#pragma unroll
  for (int step = 0; step < STEPS; ++step) {
    pixels[step] = *reinterpret_cast<const int4*>(&steps[step].pixels[first_column]);
    slots[step] = *reinterpret_cast<const int2*>(&steps[step].slot_masks[first_column]);
  }
  wait_for_previous_kernel();
  u32 flags[STEPS][COLUMNS_PER_LANE];
#pragma unroll
  for (int step = 0; step < STEPS; ++step)
#pragma unroll
    for (int column = 0; column < COLUMNS_PER_LANE; ++column)
      flags[step][column] = args.changed_pixels[u32(get_component(pixels[step], column))];
  __syncwarp();
  u32 changed = 0;
#pragma unroll
  for (int step = 0; step < STEPS; ++step)
#pragma unroll
    for (int column = 0; column < COLUMNS_PER_LANE; ++column)
      if (flags[step][column])
        changed |= (column < 2 ? slots[step].x : slots[step].y) >> column % 2 * SLOTS_PER_TILE;
  return changed & ALL_SLOTS;
}

// A warp scans one block of tasks. The cell mask is cleared here but set in `pool_changes`, which has other
// work to hide the latency of scattered single-byte writes.
extern "C" __global__ void __launch_bounds__(WARPS_PER_BLOCK* WARP_SIZE, 1)
    find_changes(const Arguments args) {
  const int thread = blockIdx.x * blockDim.x + threadIdx.x;
  const int block = min(thread / WARP_SIZE, args.task_block_count - 1),
            task_in_block = get_lane_index() / LANES_PER_TASK;
  const int task = block * WARPS_PER_BLOCK + task_in_block, group_size = args.tasks[task].group_size;
  u32 slots = block < args.long_block_count
                  ? find_changed_slots<MAX_TASK_STEPS>(args, get_steps(args, task))
                  : find_changed_slots<SHORT_TASK_STEPS>(args, get_steps(args, task));
#pragma unroll
  for (int distance = 1; distance < WARP_SIZE; distance *= 2) {
    const u32 other_slots = __shfl_xor_sync(ALL_LANES, slots, distance);
    if (distance < group_size * LANES_PER_TASK) slots |= other_slots;
  }
  const u32 tasks = __reduce_or_sync(ALL_LANES, u32(slots != 0) << task_in_block);
  if (thread / WARP_SIZE < args.task_block_count) {
    if (get_lane_index() == 0) args.changed_tasks[block] = tasks;
    if (get_lane_index() % LANES_PER_TASK == 0) args.changed_slots[task] = slots;
  }
  for (int vector = thread; vector < args.mask_vector_count; vector += gridDim.x * blockDim.x)
    reinterpret_cast<uint4*>(args.changed_cells)[vector] = {};
}

__device__ inline int count_lane_marks(const Arguments& args, int chunk) {
  const uint4* const bits =
      reinterpret_cast<const uint4*>(args.changed_tasks + chunk + get_lane_index() * BYTES_PER_LANE);
  const auto count_bits = [](uint4 words) {
    return __popc(words.x) + __popc(words.y) + __popc(words.z) + __popc(words.w);
  };
  return count_bits(bits[0]) + count_bits(bits[1]);
}

// Each lane has `count` items, of up to BITS bits. Returns the lane that has the warp's item at index `rank`,
// and sets `rank` to its index within that lane. The per-bit ballots are independent, unlike a shuffle scan.
template <int BITS>
__device__ inline int find_owner_lane(int count, int& rank) {
  int prefix_count = 0;
#pragma unroll
  for (int bit = 0; bit < BITS; ++bit)
    prefix_count += __popc(__ballot_sync(ALL_LANES, count >> bit & 1) & ~(ALL_LANES << get_lane_index()))
                    << bit;
  const int lane = __popc(__ballot_sync(ALL_LANES, prefix_count + count <= rank));
  rank -= __shfl_sync(ALL_LANES, prefix_count, lane);
  return lane;
}

// Maps an index among the marked tasks to a task index. Successive lookups must use ascending indices.
struct MarkedTasks {
  int total, chunk = 0, lane_mark_count, count_before_chunk = 0, count_through_chunk;

  __device__ explicit MarkedTasks(const Arguments& args) : lane_mark_count(count_lane_marks(args, 0)) {
    total = count_through_chunk = __reduce_add_sync(ALL_LANES, lane_mark_count);
    for (int later_chunk = CHUNK_BYTES; later_chunk < args.task_block_count; later_chunk += CHUNK_BYTES)
      total += __reduce_add_sync(ALL_LANES, count_lane_marks(args, later_chunk));
  }

  __device__ int find_task(const Arguments& args, int index) {
    while (index >= count_through_chunk) {
      lane_mark_count = count_lane_marks(args, chunk += CHUNK_BYTES);
      count_before_chunk = count_through_chunk;
      count_through_chunk += __reduce_add_sync(ALL_LANES, lane_mark_count);
    }
    int rank = index - count_before_chunk;
    const int first_block = chunk + find_owner_lane<9>(lane_mark_count, rank) * BYTES_PER_LANE;
    const u32 lane_bits = args.changed_tasks[first_block + get_lane_index()];
    const int lane = find_owner_lane<4>(__popc(lane_bits), rank);
    const u32 bits = __shfl_sync(ALL_LANES, lane_bits, lane);
    return (first_block + lane) * WARPS_PER_BLOCK + find_owner_lane<1>(bits >> get_lane_index() & 1, rank);
  }
};

// The cells of split tiles are marked by `reduce_splits` instead.
__device__ inline void mark_cells(const Arguments& args, const LaneTask& lane_task, u32 slots, int task) {
  const bool is_leader =
      task / WARPS_PER_BLOCK >= args.split_block_count && (task & (lane_task.group_size - 1)) == 0;
  if (is_leader && blockIdx.y == 0 && get_lane_in_row() < SLOTS_PER_LANE &&
      slots >> get_slot(get_lane_in_row()) & 1)
    args.changed_cells[get_component(lane_task.cells, get_lane_in_row())] = true;
}

extern "C" __global__ void __launch_bounds__(WARPS_PER_BLOCK* WARP_SIZE, RESIDENT_BLOCKS)
    pool_changes(const Arguments args) {
  wait_for_previous_kernel();
  MarkedTasks marked(args);
  for (int first = blockIdx.x * WARPS_PER_BLOCK; first < marked.total; first += gridDim.x * WARPS_PER_BLOCK) {
    const int index = first + get_warp_in_block(),
              task = marked.find_task(args, min(index, marked.total - 1));
    const LaneTask lane_task = load_lane_task(args, task);
    const u32 slot_mask = index < marked.total ? args.changed_slots[task] : 0;
    // This barrier also protects the previous iteration's shared sums until they have been read.
    const bool needs_reduction = __syncthreads_or(task / WARPS_PER_BLOCK < args.reduction_block_count);
    mark_cells(args, lane_task, slot_mask, task);
    Sums sums = {};
    if (slot_mask) sum_steps(sums, args.inputs, lane_task, slot_mask);
    if (needs_reduction)
      store_group_sums(args, sums, lane_task, slot_mask, task);
    else
      store_warp_sums(args, sums, lane_task, slot_mask);
  }
}
