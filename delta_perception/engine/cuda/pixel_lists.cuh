// Lists of pixels to recompute. A layer appends to the lists of its readers, which run later.
//
// A pixel's stamp is the last frame in which it was appended, so it is appended once per frame and only the
// count has to be reset. The order of a list is nondeterministic. No result depends on the order, or on
// redundant entries. `arguments.py` mirrors these structs.
#pragma once
#include "instructions.cuh"

struct FastDivisor {
  int value;
  u32 multiplier, shift;

  __device__ int divide(int dividend) const { return (__umulhi(dividend, multiplier) + dividend) >> shift; }
};

struct Position {
  int camera, row, column;
};

struct GridDivisors {
  FastDivisor height, width;

  __device__ Position get_position(int pixel) const {
    const int flat_row = width.divide(pixel), camera = height.divide(flat_row);
    return {camera, flat_row - camera * height.value, pixel - flat_row * width.value};
  }
};

// Maps a coordinate on one axis to the range of dependent coordinates in another image.
struct ReceptiveField {
  float scale, low, high;
  int step, max_count, size;

  __device__ int get_first(int coordinate) const { return __float2int_ru(coordinate * scale + low); }
  __device__ int get_last(int coordinate) const {
    return min(size - 1, __float2int_rd(coordinate * scale + high));
  }
};

struct PixelList {
  u32* stamps;
  int* pixels;
  int* count;
};

// Maps a layer's changed pixels to the list of a layer that reads them.
struct ReaderLink {
  PixelList list;
  ReceptiveField rows, columns;
};

struct Frame {
  u32 number, overflowed;
  int dilation, refresh_frames;

  __device__ void report_overflow(u32 max_magnitude) {
    constexpr u32 HALF_INFINITY = 0x7c00;
    if ((max_magnitude & 0xffff) == HALF_INFINITY || max_magnitude >> 16 == HALF_INFINITY) overflowed = 1;
  }
};

__device__ inline u32 get_lower_lane_mask() { return (1u << get_lane_index()) - 1; }

// All lanes of the warp must call the append functions. `stamps` are the results of this lane's exchanges.
template <int COUNT>
__device__ inline void append_unlisted_pixels(const PixelList& list, const int (&pixels)[COUNT],
                                              const u32 (&stamps)[COUNT], u32 frame) {
  int lane_count = 0;
#pragma unroll
  for (int i = 0; i < COUNT; ++i) lane_count += stamps[i] != frame;
  const int total = __reduce_add_sync(ALL_LANES, lane_count);
  int list_index = add_if(get_lane_index() == 0 && total, list.count, total);
  int lane_offset = 0;
#pragma unroll
  for (int bit = 1; bit <= COUNT; bit *= 2)
    lane_offset += bit * __popc(__ballot_sync(ALL_LANES, lane_count & bit) & get_lower_lane_mask());
  list_index = __shfl_sync(ALL_LANES, list_index, 0) + lane_offset;
#pragma unroll
  for (int i = 0; i < COUNT; ++i)
    if (stamps[i] != frame) list.pixels[list_index++] = pixels[i];
}

// Appends `pixel` to several lists together, so that their round trips to L2 overlap.
template <int LISTS>
__device__ inline void append_same_pixel(const ReaderLink* links, int pixel, bool predicate, u32 frame) {
  u32 stamps[LISTS], lane_masks[LISTS];
  int starts[LISTS];
#pragma unroll
  for (int i = 0; i < LISTS; ++i) stamps[i] = exchange_if(predicate, links[i].list.stamps + pixel, frame);
#pragma unroll
  for (int i = 0; i < LISTS; ++i) {
    lane_masks[i] = __ballot_sync(ALL_LANES, stamps[i] != frame);
    starts[i] = add_if(get_lane_index() == 0 && lane_masks[i], links[i].list.count, __popc(lane_masks[i]));
  }
#pragma unroll
  for (int i = 0; i < LISTS; ++i) {
    const int list_index =
        __shfl_sync(ALL_LANES, starts[i], 0) + __popc(lane_masks[i] & get_lower_lane_mask());
    if (stamps[i] != frame) links[i].list.pixels[list_index] = pixel;
  }
}

__device__ inline void append_readers(const ReaderLink& link, Position source, bool predicate, u32 frame) {
  constexpr int PATCH_SIZE = 3;  // the stamps of a patch are exchanged concurrently
  const ReceptiveField &rows = link.rows, &columns = link.columns;
  const u32 row_end = predicate ? max(0, rows.get_last(source.row) + 1) : 0,
            column_end = max(0, columns.get_last(source.column) + 1);
#pragma unroll 1
  for (int row_offset = 0; row_offset < rows.max_count; row_offset += PATCH_SIZE) {
#pragma unroll 1
    for (int column_offset = 0; column_offset < columns.max_count; column_offset += PATCH_SIZE) {
      const int top = rows.get_first(source.row) + row_offset * rows.step;
      const int left = columns.get_first(source.column) + column_offset * columns.step;
      const int corner = (source.camera * rows.size + top) * columns.size + left;
      int pixels[PATCH_SIZE * PATCH_SIZE];
      u32 stamps[PATCH_SIZE * PATCH_SIZE];
#pragma unroll
      for (int i = 0; i < PATCH_SIZE * PATCH_SIZE; ++i) {
        const int row = top + i / PATCH_SIZE * rows.step, column = left + i % PATCH_SIZE * columns.step;
        pixels[i] = corner + i / PATCH_SIZE * rows.step * columns.size + i % PATCH_SIZE * columns.step;
        stamps[i] =
            exchange_if(u32(row) < row_end & u32(column) < column_end, link.list.stamps + pixels[i], frame);
      }
      append_unlisted_pixels(link.list, pixels, stamps, frame);
    }
  }
}
