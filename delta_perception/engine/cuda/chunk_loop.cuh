// The main loop of the layers that use no tensor cores. A thread computes one chunk of one listed pixel. An
// item is one channel tile of one pixel.
//
// Macro: LANES, the number of adjacent lanes per item. It is 8 unless the layer has fewer chunks.
#pragma once
#include "layer.cuh"

constexpr int THREADS_PER_BLOCK = 256;
constexpr int ITEMS_PER_BLOCK = THREADS_PER_BLOCK / LANES;

// `compute(pixel, first_channel)` returns a Chunk before its activation.
template <typename Compute>
__device__ inline void update_layer(const Layer& layer, const FastDivisor& channel_tiles, Compute compute) {
  __shared__ int changed_pixels[ITEMS_PER_BLOCK];
  layer.prefetch_reader_lists();
  wait_for_previous_kernel();
  const int item_count = layer.load_pixel_count() * channel_tiles.value;
  const u32 frame = layer.load_frame_number();
  u32 max_magnitude = 0;
  for (int first_item = blockIdx.x * ITEMS_PER_BLOCK;; first_item += gridDim.x * ITEMS_PER_BLOCK) {
    const int item = first_item + threadIdx.x / LANES, list_index = channel_tiles.divide(item);
    const int pixel = layer.load_pixel_index(list_index);
    if (first_item >= item_count) break;

    const int channel =
        (item - list_index * channel_tiles.value) * CHANNEL_TILE_SIZE + threadIdx.x % LANES * CHUNK_CHANNELS;
    const bool is_valid = item < item_count && channel < layer.channel_count;
    half_bits* const state_chunk = layer.state + pixel * layer.channel_count + channel;
    uint4 current;
    bool should_store = is_valid;
    if (is_valid) {
      const uint4 previous = layer.thresholds ? load_ordered(state_chunk) : uint4{};
      const float threshold = layer.thresholds ? layer.get_threshold(pixel) : -1.0f;
      current = compute(pixel, channel).apply_activation(layer.activation);
      should_store = has_changed(current, previous, threshold);
    }
    if (first_item + gridDim.x * ITEMS_PER_BLOCK >= item_count) launch_dependent_kernels();
    should_store =
        __ballot_sync(ALL_LANES, should_store) >> (get_lane_index() / LANES * LANES) & ((1u << LANES) - 1);
    if (should_store && is_valid) {
      *reinterpret_cast<uint4*>(state_chunk) = current;
      max_magnitude = update_max_magnitude(max_magnitude, current);
    }

    if (layer.thresholds) {  // compacted into full warps, which need far fewer atomic appends
      __syncthreads();
      if (threadIdx.x % LANES == 0) changed_pixels[threadIdx.x / LANES] = should_store ? pixel : -1;
      __syncthreads();
      if (threadIdx.x < ITEMS_PER_BLOCK) {
        const int changed_pixel = changed_pixels[threadIdx.x];
        layer.notify_readers(max(changed_pixel, 0), changed_pixel >= 0, frame);
      }
    }
  }
  layer.frame->report_overflow(max_magnitude);
}
