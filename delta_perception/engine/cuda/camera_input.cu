// Detects the changed pixels of the input images and stores them. The three kernels run in source order.
//
// Masks hold one bit per pixel, one word for each row segment of 32 pixels.
//
// Macros: VALUE_BYTES of the frames' type (uint8, fp16, fp32 or fp64), CHANNELS, and the constants of
// `thresholds.py`.
#include "pixel_lists.cuh"

constexpr int MAX_CHANNELS = 4;
constexpr int THREADS_PER_BLOCK = 256;
constexpr int ROWS_PER_WARP = 4;
constexpr int SEGMENTS_PER_BLOCK = 128;
constexpr int SAMPLES = SAMPLES_PER_AXIS * SAMPLES_PER_AXIS;

struct Pixel {
  float values[MAX_CHANNELS];

  static __device__ Pixel from_halves(uint2 halves) {
    const float2 low = unpack_halves(halves.x), high = unpack_halves(halves.y);
    return {{low.x, low.y, high.x, high.y}};
  }
};

struct CameraInputArguments {
  const char* frames;
  half_bits* state;
  const float* relative_thresholds;  // [camera], as fractions of the contrast; negative to store all
  float* thresholds;                 // [camera], written by `compute_thresholds`
  u32 *over_threshold, *difference_mask, *change_mask;
  int* moving_segments;
  Frame* frame;
  int camera_stride, channel_stride, row_stride, column_stride;
  float scale[MAX_CHANNELS], bias[MAX_CHANNELS];
  GridDivisors segments;  // rows by segments
  GridDivisors warps;     // groups of rows by segments
  int camera_count, height, width, state_channel_count, store_all;

  __device__ uint2 load_input_pixel(int camera, int row, int column) const {
    float values[MAX_CHANNELS] = {};
#pragma unroll
    for (int channel = 0; channel < CHANNELS; ++channel) {
      const u32 offset =
          camera * camera_stride + channel * channel_stride + row * row_stride + column * column_stride;
      const float raw = VALUE_BYTES == 1   ? reinterpret_cast<const u8*>(frames)[offset]
                        : VALUE_BYTES == 2 ? to_float(reinterpret_cast<const half_bits*>(frames)[offset])
                        : VALUE_BYTES == 4 ? reinterpret_cast<const float*>(frames)[offset]
                                           : float(reinterpret_cast<const double*>(frames)[offset]);
      values[channel] = fmaf(raw, scale[channel], bias[channel]);
    }
    return make_uint2(pack_halves(values[0], values[1]), pack_halves(values[2], values[3]));
  }

  __device__ uint2& get_stored_pixel(int camera, int row, int column) const {
    return *reinterpret_cast<uint2*>(state +
                                     ((camera * height + row) * width + column) * state_channel_count);
  }

  __device__ int get_word_index(int camera, int row, int segment) const {
    return (camera * height + row) * warps.width.value + segment;
  }
};

// Adds in a fixed order, so that the threshold is deterministic.
template <typename Number>
__device__ inline Number reduce_block_sum(Number value, Number* partial_sums) {
  for (int distance = WARP_SIZE / 2; distance > 0; distance /= 2)
    value += __shfl_xor_sync(ALL_LANES, value, distance);
  if (get_lane_index() == 0) partial_sums[threadIdx.x / WARP_SIZE] = value;
  __syncthreads();
  value = partial_sums[get_lane_index()];
  for (int distance = WARP_SIZE / 2; distance > 0; distance /= 2)
    value += __shfl_xor_sync(ALL_LANES, value, distance);
  return value;
}

// Computes each camera's threshold from its contrast and noise. One block per camera, one thread per sample.
extern "C" __global__ void __launch_bounds__(SAMPLES)
    compute_thresholds(const __grid_constant__ CameraInputArguments arguments) {
  static_assert(SAMPLES == WARP_SIZE * WARP_SIZE && NOISE_STEPS == 4,
                "the reductions assume 1024 samples and 4 noise steps");
  __shared__ float sums[WARP_SIZE], deviations[WARP_SIZE];
  __shared__ u64 noisy_counts[WARP_SIZE];
  wait_for_previous_kernel();
  launch_dependent_kernels();
  const int camera = blockIdx.x;
  const float relative_threshold = arguments.relative_thresholds[camera];
  const int row = (2 * (threadIdx.x / SAMPLES_PER_AXIS) + 1) * arguments.height / (2 * SAMPLES_PER_AXIS);
  const int column = (2 * (threadIdx.x % SAMPLES_PER_AXIS) + 1) * arguments.width / (2 * SAMPLES_PER_AXIS);
  const int baseline_column = (column + NOISE_BASELINE_COLUMNS) % arguments.width;
  const Pixel current = Pixel::from_halves(arguments.load_input_pixel(camera, row, column)),
              previous = Pixel::from_halves(arguments.get_stored_pixel(camera, row, column));
  const Pixel current_baseline = Pixel::from_halves(arguments.load_input_pixel(camera, row, baseline_column)),
              previous_baseline =
                  Pixel::from_halves(arguments.get_stored_pixel(camera, row, baseline_column));

  float sum = 0, deviation = 0;
  for (int i = 0; i < CHANNELS; ++i) sum += current.values[i];
  const float mean = reduce_block_sum(sum, sums) / (SAMPLES * CHANNELS);
  for (int i = 0; i < CHANNELS; ++i) deviation += fabsf(current.values[i] - mean);
  const float base_threshold =
      relative_threshold * reduce_block_sum(deviation, deviations) / (SAMPLES * CHANNELS);

  u64 packed_counts = 0;  // four counts of 16 bits
  for (int i = 0; i < CHANNELS; ++i) {
    const float noise = fabsf(current.values[i] - previous.values[i] -
                              (current_baseline.values[i] - previous_baseline.values[i]));
    for (int step = 0; step < NOISE_STEPS; ++step)
      packed_counts += u64(noise * (THRESHOLD_PER_NOISE_PERCENT / 100.0f) >
                           base_threshold * (1 + float(step) / NOISE_STEPS))
                       << 16 * step;
  }
  packed_counts = reduce_block_sum(packed_counts, noisy_counts);
  int step_count = 0;
  for (int step = 0; step < NOISE_STEPS; ++step)
    step_count += 2 * (packed_counts >> 16 * step & 0xffff) > SAMPLES * CHANNELS;
  if (threadIdx.x == 0)
    arguments.thresholds[camera] =
        relative_threshold > 0 ? base_threshold * (1 + float(step_count) / NOISE_STEPS) : relative_threshold;
}

// A warp owns the same segment of four rows: its words in the masks, and its pixels in the state.
extern "C" __global__ void __launch_bounds__(THREADS_PER_BLOCK)
    detect_changes(const __grid_constant__ CameraInputArguments arguments) {
  wait_for_previous_kernel();
  launch_dependent_kernels();
  const Position warp =
      arguments.warps.get_position(blockIdx.x * (THREADS_PER_BLOCK / WARP_SIZE) + threadIdx.x / WARP_SIZE);
  const int top = warp.row * ROWS_PER_WARP, column = warp.column * WARP_SIZE + get_lane_index();
  bool is_moving = false;
  if (warp.camera < arguments.camera_count) {
    const float threshold = arguments.thresholds[warp.camera];
    uint2 current[ROWS_PER_WARP], previous[ROWS_PER_WARP];
#pragma unroll
    for (int i = 0; i < ROWS_PER_WARP; ++i) {
      const int row = min(top + i, arguments.height - 1), x = min(column, arguments.width - 1);
      current[i] = arguments.load_input_pixel(warp.camera, row, x),
      previous[i] = arguments.get_stored_pixel(warp.camera, row, x);
    }
    __syncwarp();  // lanes past the edge read a pixel that their neighbour writes
    u32 magnitude = 0;
#pragma unroll
    for (int i = 0; i < ROWS_PER_WARP; ++i) {
      if (top + i >= arguments.height) break;
      const float2 change = unpack_halves(update_max_difference(
          update_max_difference(0, current[i].x, previous[i].x), current[i].y, previous[i].y));
      const float max_difference = max_propagate_nan(change.x, change.y);
      const u32 over_threshold =
          __ballot_sync(ALL_LANES, column < arguments.width && !(max_difference <= threshold));
      const u32 difference_mask = __ballot_sync(ALL_LANES, column < arguments.width && max_difference != 0);
      magnitude = update_max_magnitude(update_max_magnitude(magnitude, current[i].x), current[i].y);
      if (arguments.store_all && column < arguments.width)
        arguments.get_stored_pixel(warp.camera, top + i, column) = current[i];
      if (get_lane_index() == i) {
        arguments.over_threshold[arguments.get_word_index(warp.camera, top + i, warp.column)] =
            over_threshold;
        arguments.difference_mask[arguments.get_word_index(warp.camera, top + i, warp.column)] =
            difference_mask | over_threshold;
        is_moving = over_threshold != 0;
      }
    }
    arguments.frame->report_overflow(magnitude);
  }
  const int moving_count = __syncthreads_count(is_moving);
  if (threadIdx.x == 0 && moving_count) atomicAdd(arguments.moving_segments, moving_count);
}

__device__ inline u32 compute_dilated_word(const CameraInputArguments& arguments, Position segment,
                                           int radius) {
  constexpr int IN_FLIGHT = 9;
  const int pitch = arguments.warps.width.value, bottom = min(arguments.height - 1, segment.row + radius);
  const u32* column = arguments.over_threshold + arguments.get_word_index(segment.camera, 0, segment.column);
  u32 left = 0, middle = 0, right = 0;
  for (int row = max(0, segment.row - radius); row <= bottom; row += IN_FLIGHT) {
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; ++i) {
      const u32* words = column + min(row + i, bottom) * pitch;
      middle |= words[0];
      left |= segment.column > 0 ? words[-1] : 0;
      right |= segment.column + 1 < pitch ? words[1] : 0;
    }
  }
  u32 word = middle;
  for (int shift = 1; shift <= radius; ++shift)
    word |= __funnelshift_l(left, middle, shift) | __funnelshift_r(middle, right, shift);
  return word;
}

// A thread computes the change mask of one segment. The block's warps then copy the segments with changes.
extern "C" __global__ void __launch_bounds__(THREADS_PER_BLOCK)
    store_changed_pixels(const __grid_constant__ CameraInputArguments arguments) {
  constexpr int IN_FLIGHT = 4;
  __shared__ uint2 queue[SEGMENTS_PER_BLOCK];  // a segment's word index and change mask
  __shared__ int queue_length;
  if (threadIdx.x == 0) queue_length = 0;
  __syncthreads();
  wait_for_previous_kernel();
  launch_dependent_kernels();
  const int word_index = blockIdx.x * SEGMENTS_PER_BLOCK + threadIdx.x;
  const Position segment = arguments.segments.get_position(word_index);
  if (threadIdx.x < SEGMENTS_PER_BLOCK && segment.camera < arguments.camera_count) {
    const Frame frame = *arguments.frame;
    const u32 difference_mask = arguments.difference_mask[word_index],
              dilated_mask = compute_dilated_word(arguments, segment, frame.dilation);
    const int refresh_phase = arguments.segments.height.divide(segment.row * frame.refresh_frames);
    const u32 change_mask = frame.refresh_frames && refresh_phase == frame.number % frame.refresh_frames
                                ? difference_mask
                                : difference_mask & dilated_mask;
    arguments.change_mask[word_index] = change_mask;
    if (change_mask) queue[atomicAdd(&queue_length, 1)] = make_uint2(word_index, change_mask);
  }
  __syncthreads();

  for (int first_entry = threadIdx.x / WARP_SIZE * IN_FLIGHT; first_entry < queue_length;
       first_entry += THREADS_PER_BLOCK / WARP_SIZE * IN_FLIGHT) {
    uint2 current[IN_FLIGHT];
    uint2* targets[IN_FLIGHT];
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; ++i) {
      const uint2 entry = queue[min(first_entry + i, queue_length - 1)];
      const Position position = arguments.segments.get_position(entry.x);
      const int column = min(position.column * WARP_SIZE + get_lane_index(), arguments.width - 1);
      current[i] = arguments.load_input_pixel(position.camera, position.row, column);
      targets[i] = entry.y >> get_lane_index() & 1
                       ? &arguments.get_stored_pixel(position.camera, position.row, column)
                       : nullptr;
    }
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; ++i)
      if (targets[i]) *targets[i] = current[i];
  }
}
