// Loads and stores rows of channels. Eight lanes share a row, and a warp holds four interleaved rows.
// A block owns one channel tile (blockIdx.y) of 16 * PAIR_COUNT channels.
//
// DTYPE       the input dtype, as defined below. The output has the same dtype, or FLOAT16 for FLOAT8.
// PAIR_COUNT  the channel pairs per lane, 1 to 5.
// ALIGNED     rows are 16-byte aligned and fill their channel tiles: vector accesses, with no bounds checks.
// STREAMING   the working set exceeds L2: the output is evicted first, so the inputs and plan stay cached.
#pragma once
#include "ptx.cuh"

#define FLOAT32 0
#define FLOAT16 1
#define BFLOAT16 2
#define FLOAT8 3

#if DTYPE == FLOAT32
using Element = float;
using Pair = float2;
using Output = float;
using OutputPair = float2;
__device__ inline Pair make_pair(Element low, Element high) { return make_float2(low, high); }
__device__ inline float2 widen_pair(Pair pair) { return pair; }
__device__ inline OutputPair narrow_pair(float2 pair) { return pair; }
#else
using Output = u16;
using OutputPair = u32;
#if DTYPE == FLOAT8
using Element = u8;
using Pair = u16;
__device__ inline float2 widen_pair(Pair pair) { return unpack_halves(convert_float8_pair(pair)); }
#else
using Element = u16;
using Pair = u32;
__device__ inline float2 widen_pair(Pair pair) {
  if (DTYPE == FLOAT16) return unpack_halves(pair);
  return make_float2(__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000u));
}
#endif
__device__ inline Pair make_pair(Element low, Element high) { return low | u32(high) << 8 * sizeof(Element); }
__device__ inline OutputPair narrow_pair(float2 pair) {
  return DTYPE == BFLOAT16 ? pack_bfloats(pair.x, pair.y) : pack_halves(pair.x, pair.y);
}
#endif

__device__ inline float widen_element(Element value) { return widen_pair(make_pair(value, 0)).x; }
__device__ inline Output narrow_element(float value) {
  const OutputPair pair = narrow_pair(make_float2(value, 0));
  Output first;
  memcpy(&first, &pair, sizeof first);
  return first;
}

constexpr int ROWS_PER_WARP = 4, LANES_PER_ROW = 8;
constexpr int CHANNELS_PER_TILE = 2 * PAIR_COUNT * LANES_PER_ROW;
// A lane's leading pairs are contiguous and fill 16-byte output vectors; the remainder are accessed singly.
constexpr int VECTOR_PAIRS = 16 / sizeof(OutputPair);
constexpr int PAIRS_IN_VECTORS = ALIGNED ? PAIR_COUNT / VECTOR_PAIRS * VECTOR_PAIRS : 0;

__device__ inline int get_row_in_warp() { return get_lane_index() % ROWS_PER_WARP; }
__device__ inline int get_lane_in_row() { return get_lane_index() / ROWS_PER_WARP; }

// Returns the first channel of this lane's pair with index `pair`. It may exceed the row's last channel.
__device__ inline int get_channel(int pair) {
  const int run_length = pair < PAIRS_IN_VECTORS ? VECTOR_PAIRS : 1, offset = pair % run_length;
  return blockIdx.y * CHANNELS_PER_TILE +
         2 * ((pair - offset) * LANES_PER_ROW + get_lane_in_row() * run_length + offset);
}

template <class T>
__device__ inline void store_output(T* address, T value) {
  if (STREAMING)
    __stcs(address, value);
  else
    *address = value;
}

// Compiles to one instruction, whereas indexing an array by a 64-bit product takes three.
template <class T>
__device__ inline T* offset_pointer(T* address, u32 count, u32 stride_bytes) {
  return (T*)((const char*)address + u64(count) * stride_bytes);
}

// A lane beyond the row's end reloads the last channel, which costs less than a branch.
__device__ inline void load_row(Pair (&pairs)[PAIR_COUNT], const Element* rows, u32 index, int channels) {
  struct alignas(VECTOR_PAIRS * sizeof(Pair)) Vector {
    Pair pairs[VECTOR_PAIRS];
  };
  const auto get_address = [&](int channel) {
    return offset_pointer(rows + (ALIGNED ? channel : min(channel, channels - 1)), index,
                          channels * sizeof(Element));
  };
#pragma unroll
  for (int pair = 0; pair < PAIRS_IN_VECTORS; pair += VECTOR_PAIRS) {
    const Vector vector = *reinterpret_cast<const Vector*>(get_address(get_channel(pair)));
#pragma unroll
    for (int i = 0; i < VECTOR_PAIRS; ++i) pairs[pair + i] = vector.pairs[i];
  }
#pragma unroll
  for (int pair = PAIRS_IN_VECTORS; pair < PAIR_COUNT; ++pair) {
    if (ALIGNED)
      pairs[pair] = *reinterpret_cast<const Pair*>(get_address(get_channel(pair)));
    else
      pairs[pair] = make_pair(*get_address(get_channel(pair)), *get_address(get_channel(pair) + 1));
  }
}

__device__ inline bool is_in_row(int channel, int channels) { return ALIGNED || channel < channels; }

__device__ inline void store_row(Output* rows, u32 index, int channels, const float2 (&sums)[PAIR_COUNT],
                                 float scale) {
  const auto get_address = [&](int channel) {
    return offset_pointer(rows + channel, index, channels * sizeof(Output));
  };
  const auto scale_pair = [&](int pair) { return make_float2(sums[pair].x * scale, sums[pair].y * scale); };
#pragma unroll
  for (int pair = 0; pair < PAIRS_IN_VECTORS; pair += VECTOR_PAIRS) {
    OutputPair pairs[VECTOR_PAIRS];
#pragma unroll
    for (int i = 0; i < VECTOR_PAIRS; ++i) pairs[i] = narrow_pair(scale_pair(pair + i));
    uint4 vector;
    memcpy(&vector, pairs, sizeof vector);
    store_output(reinterpret_cast<uint4*>(get_address(get_channel(pair))), vector);
  }
#pragma unroll
  for (int pair = PAIRS_IN_VECTORS; pair < PAIR_COUNT; ++pair) {
    const int channel = get_channel(pair);
    if (ALIGNED) {
      store_output(reinterpret_cast<OutputPair*>(get_address(channel)), narrow_pair(scale_pair(pair)));
    } else {
      if (channel < channels) store_output(get_address(channel), narrow_element(scale_pair(pair).x));
      if (channel + 1 < channels) store_output(get_address(channel) + 1, narrow_element(scale_pair(pair).y));
    }
  }
}
