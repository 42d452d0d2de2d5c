// The epilogue of every layer's kernel: apply the activation, compare, store, and notify the readers.
//
// The state is fp16 [pixel, channel], with the channels padded to a multiple of CHUNK_CHANNELS. One channel
// tile of one pixel is compared and stored as a unit by lanes of one warp, its only writer.
#pragma once
#include "activation.cuh"
#include "pixel_lists.cuh"

constexpr int CHUNK_CHANNELS = 8;  // channels in 16 bytes
constexpr int CHANNEL_TILE_SIZE = 64;
constexpr int MAX_LINKS = 4;

struct Layer {
  half_bits* state;
  const int* pixel_list;  // the pixels to compute; null for all
  const int* pixel_list_length;
  const float* thresholds;  // [camera]; null to store without comparing
  u32* change_stamps;       // [pixel]: the last frame that changed it; null if unused
  Frame* frame;
  GridDivisors grid;
  int pixel_count, channel_count;
  Activation activation;
  int same_pixel_link_count, link_count;  // same-pixel links come first
  ReaderLink links[MAX_LINKS];

  __device__ int load_pixel_count() const {
    return pixel_list ? load_ordered(pixel_list_length) : pixel_count;
  }
  __device__ u32 load_frame_number() const {
    return load_ordered(reinterpret_cast<const int*>(&frame->number));
  }

  // Returns a valid pixel even for `list_index` past the end, so the load need not wait for the length.
  __device__ int load_pixel_index(int list_index) const {
    list_index = min(list_index, pixel_count - 1);
    return pixel_list ? load_ordered(pixel_list + list_index) : list_index;
  }

  __device__ float get_threshold(int pixel) const { return thresholds[grid.get_position(pixel).camera]; }

  // All lanes of the warp must call this, each with its own `pixel`.
  __device__ void notify_readers(int pixel, bool changed, u32 frame) const {
    if (!__any_sync(ALL_LANES, changed)) return;
    if (changed && change_stamps) change_stamps[pixel] = frame;
    int notified_count = 0;
    if (same_pixel_link_count >= 2)
      append_same_pixel<2>(links, pixel, changed, frame), notified_count = 2;
    else if (same_pixel_link_count)
      append_same_pixel<1>(links, pixel, changed, frame), notified_count = 1;
#pragma unroll 1
    for (int i = notified_count; i < link_count; ++i)
      append_readers(links[i], grid.get_position(pixel), changed, frame);
  }

  __device__ void prefetch_reader_lists() const {
    if (threadIdx.x >= WARP_SIZE || !thresholds) return;
    if (blockIdx.x == 0) prefetch_to_l2(thresholds);
#pragma unroll 1
    for (int i = 0; i < link_count; ++i) {
      const u32 bytes =
          grid.get_position(pixel_count).camera * links[i].rows.size * links[i].columns.size * sizeof(int);
      prefetch_range_to_l2(links[i].list.stamps, bytes);
      prefetch_range_to_l2(links[i].list.pixels, bytes / 4);
    }
  }
};

struct Chunk {
  float values[CHUNK_CHANNELS];

  static __device__ Chunk from_halves(uint4 halves) {
    const float2 a = unpack_halves(halves.x), b = unpack_halves(halves.y);
    const float2 c = unpack_halves(halves.z), d = unpack_halves(halves.w);
    return {{a.x, a.y, b.x, b.y, c.x, c.y, d.x, d.y}};
  }

  static __device__ Chunk load(const half_bits* halves) {
    return from_halves(*reinterpret_cast<const uint4*>(halves));
  }

  static __device__ Chunk load(const float* constants) {
    const float4* quads = reinterpret_cast<const float4*>(constants);
    const float4 a = __ldg(quads), b = __ldg(quads + 1);
    return {{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}};
  }

  __device__ float& operator[](int channel) { return values[channel]; }

  __device__ uint4 apply_activation(const Activation& activation) const {
    return make_uint4(pack_halves(activation(values[0]), activation(values[1])),
                      pack_halves(activation(values[2]), activation(values[3])),
                      pack_halves(activation(values[4]), activation(values[5])),
                      pack_halves(activation(values[6]), activation(values[7])));
  }
};

// The comparison is negated so that NaN is a change, and is overwritten by the next finite frame.
__device__ inline bool has_changed(uint4 current, uint4 previous, float threshold) {
  u32 max_difference =
      update_max_difference(update_max_difference(0, current.x, previous.x), current.y, previous.y);
  max_difference = update_max_difference(update_max_difference(max_difference, current.z, previous.z),
                                         current.w, previous.w);
  const float2 pair = unpack_halves(max_difference);
  return !(pair.x <= threshold && pair.y <= threshold);
}

__device__ inline u32 update_max_magnitude(u32 max_magnitude, uint4 halves) {
  max_magnitude = update_max_magnitude(update_max_magnitude(max_magnitude, halves.x), halves.y);
  return update_max_magnitude(update_max_magnitude(max_magnitude, halves.z), halves.w);
}
