// Kernels that maintain the pixel lists between the layers.
#include "pixel_lists.cuh"

constexpr int THREADS_PER_BLOCK = 256;
constexpr int SEGMENTS_PER_WARP = 4;
constexpr int ROWS_IN_FLIGHT = 8;

struct CollectArguments {
  PixelList list;
  const u32* changes;  // the source's stamps, or a camera input's mask of one bit per pixel
  const Frame* frame;
  GridDivisors segments;         // the reader's rows, split into segments of 32 pixels
  ReceptiveField rows, columns;  // from the reader's pixels to the source's
  int camera_count, width, is_bit_mask, is_only_source;
};

// Whether the reader's pixels `first_column` to `last_column` in the row of `segment` read a changed pixel.
__device__ inline bool has_changed_input(const CollectArguments& arguments, Position segment,
                                         int first_column, int last_column, u32 frame) {
  const int top = max(0, arguments.rows.get_first(segment.row)),
            bottom = arguments.rows.get_last(segment.row);
  const int left = max(0, arguments.columns.get_first(first_column)),
            right = arguments.columns.get_last(last_column);
  const int pitch =
      arguments.is_bit_mask ? (arguments.columns.size + WARP_SIZE - 1) / WARP_SIZE : arguments.columns.size;
  const u32* image = arguments.changes + segment.camera * arguments.rows.size * pitch;
  u32 changed = 0;
  if (!arguments.is_bit_mask) {
    for (int row = top; row <= bottom; ++row)
      for (int column = left; column <= right; ++column) changed |= image[row * pitch + column] == frame;
  } else if (left <= right) {
    for (int word = left / WARP_SIZE; word <= right / WARP_SIZE; ++word) {
      const int first_bit = max(0, left - word * WARP_SIZE),
                last_bit = min(WARP_SIZE - 1, right - word * WARP_SIZE);
      u32 bits = 0;
      for (int row = top; row <= bottom; row += ROWS_IN_FLIGHT)
#pragma unroll
        for (int i = 0; i < ROWS_IN_FLIGHT; ++i) bits |= image[min(row + i, bottom) * pitch + word];
      changed |= bits & ALL_LANES << first_bit & ALL_LANES >> (WARP_SIZE - 1 - last_bit);
    }
  }
  return changed;
}

// Fills a list by scanning the source, for sources whose pixels have too many readers to notify.
// A warp owns SEGMENTS_PER_WARP segments. It tests them in groups of COLUMNS_PER_LANE columns first, and then
// tests single pixels only in the groups that read a change.
extern "C" __global__ void __launch_bounds__(THREADS_PER_BLOCK)
    collect_pixels(const __grid_constant__ CollectArguments arguments) {
  constexpr int LANES_PER_SEGMENT = WARP_SIZE / SEGMENTS_PER_WARP,
                COLUMNS_PER_LANE = WARP_SIZE / LANES_PER_SEGMENT;
  wait_for_previous_kernel();
  launch_dependent_kernels();
  const u32 frame = arguments.frame->number;
  const int first_segment = (blockIdx.x * THREADS_PER_BLOCK + threadIdx.x) / WARP_SIZE * SEGMENTS_PER_WARP;
  const Position lane_segment =
      arguments.segments.get_position(first_segment + get_lane_index() / LANES_PER_SEGMENT);
  const int first_column =
                lane_segment.column * WARP_SIZE + get_lane_index() % LANES_PER_SEGMENT * COLUMNS_PER_LANE,
            last_column = min(first_column + COLUMNS_PER_LANE, arguments.width) - 1;
  const u32 candidate_mask = __ballot_sync(
      ALL_LANES, lane_segment.camera < arguments.camera_count && first_column <= last_column &&
                     has_changed_input(arguments, lane_segment, first_column, last_column, frame));
  if (!candidate_mask) return;

  int pixels[SEGMENTS_PER_WARP];
  u32 stamps[SEGMENTS_PER_WARP];
#pragma unroll
  for (int i = 0; i < SEGMENTS_PER_WARP; ++i) {
    const Position segment = arguments.segments.get_position(first_segment + i);
    const int column = segment.column * WARP_SIZE + get_lane_index();
    const bool should_append =
        candidate_mask >> (i * LANES_PER_SEGMENT + get_lane_index() / COLUMNS_PER_LANE) & 1 &&
        column < arguments.width && has_changed_input(arguments, segment, column, column, frame);
    pixels[i] = (segment.camera * arguments.segments.height.value + segment.row) * arguments.width + column;
    stamps[i] = arguments.is_only_source
                    ? frame - should_append
                    : exchange_if(should_append, arguments.list.stamps + pixels[i], frame);
  }

  // Appends in segment order, so that adjacent list entries read overlapping inputs.
  u32 lane_masks[SEGMENTS_PER_WARP];
  int total = 0;
#pragma unroll
  for (int i = 0; i < SEGMENTS_PER_WARP; ++i)
    total += __popc(lane_masks[i] = __ballot_sync(ALL_LANES, stamps[i] != frame));
  int list_index = __shfl_sync(ALL_LANES, add_if(get_lane_index() == 0, arguments.list.count, total), 0);
#pragma unroll
  for (int i = 0; i < SEGMENTS_PER_WARP; ++i) {
    if (stamps[i] != frame)
      arguments.list.pixels[list_index + __popc(lane_masks[i] & get_lower_lane_mask())] = pixels[i];
    list_index += __popc(lane_masks[i]);
  }
}

struct EndFrameArguments {
  Frame* frame;
  int* counts;
  int* report;  // in host memory: the counts, then the fp16 overflow flag
  int counter_count;
};

extern "C" __global__ void __launch_bounds__(THREADS_PER_BLOCK)
    end_frame(const __grid_constant__ EndFrameArguments arguments) {
  for (int i = threadIdx.x; i < arguments.counter_count; i += THREADS_PER_BLOCK) {
    arguments.report[i] = arguments.counts[i];
    arguments.counts[i] = 0;
  }
  if (threadIdx.x == 0) {
    arguments.report[arguments.counter_count] = arguments.frame->overflowed;
    arguments.frame->overflowed = 0;
    ++arguments.frame->number;
  }
}
