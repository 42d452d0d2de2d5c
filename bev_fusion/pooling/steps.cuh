// One step of a tile: sums[channel, slot] += feat[channel, column] * depth[column, slot] on tensor cores.
// A slot is one of the tile's 16 cells, and a column is one of 16 pixels that contribute to it. Both operands
// are loaded from global memory directly into fragments. With r = get_row_in_warp(), a lane holds the
// features of columns 4 * r + 0..3 and their depths for slots get_lane_in_row() + {0, 8}; it owns the sums of
// slots 2 * r + {0, 1, 8, 9}.
#pragma once
#include "rows.cuh"

constexpr int SLOTS_PER_TILE = 16, COLUMNS_PER_STEP = 16;
constexpr int COLUMNS_PER_LANE = 4, SLOT_HALVES = 2;
constexpr u32 NO_POINT = 0xff;

// The point in (slot, column) has depth[depth_bases[column] + bins[slot][column] * bin_stride].
struct alignas(32) Step {
  int pixels[COLUMNS_PER_STEP];
  int depth_bases[COLUMNS_PER_STEP];
  u8 bins[SLOTS_PER_TILE][COLUMNS_PER_STEP];
  u16 slot_masks[COLUMNS_PER_STEP];  // a bit for each slot with a point in the column
};

struct Inputs {
  const Element *depth, *feat;
  int channels, bin_stride;
};

struct Indices {
  int4 pixels, depth_bases;
  u32 bins[SLOT_HALVES];

  __device__ u32 get_bin(int half, int column) const { return __byte_perm(bins[half], 0, 0x4440 + column); }
};

struct Operands {
  Pair feat[COLUMNS_PER_LANE][PAIR_COUNT];
  u32 depth_bits[SLOT_HALVES][COLUMNS_PER_LANE];
};

// [half of the slots][channel pair]: the pair's first and second channel, each for two adjacent slots.
struct Sums {
  float2 first[SLOT_HALVES][PAIR_COUNT], second[SLOT_HALVES][PAIR_COUNT];
};

__device__ inline int get_gathered_slot(int half) {
  return half * SLOTS_PER_TILE / SLOT_HALVES + get_lane_in_row();
}

__device__ inline Indices load_indices(const Step& step) {
  const int column = COLUMNS_PER_LANE * get_row_in_warp();
  const auto load_bins = [&](int half) {
    return *reinterpret_cast<const u32*>(&step.bins[get_gathered_slot(half)][column]);
  };
  return {*reinterpret_cast<const int4*>(&step.pixels[column]),
          *reinterpret_cast<const int4*>(&step.depth_bases[column]),
          {load_bins(0), load_bins(1)}};
}

__device__ inline int get_component(int4 vector, int i) {
  return i == 0 ? vector.x : i == 1 ? vector.y : i == 2 ? vector.z : vector.w;
}

__device__ inline void gather_operands(Operands& operands, const Inputs& inputs, const Indices& indices) {
#pragma unroll
  for (int column = 0; column < COLUMNS_PER_LANE; ++column) {
    load_row(operands.feat[column], inputs.feat, get_component(indices.pixels, column), inputs.channels);
    const Element* const base =
        offset_pointer(inputs.depth, get_component(indices.depth_bases, column), sizeof(Element));
#pragma unroll
    for (int half = 0; half < SLOT_HALVES; ++half) {
      const u32 bin = indices.get_bin(half, column);
      const Element* const address = offset_pointer(base, bin, inputs.bin_stride * sizeof(Element));
      operands.depth_bits[half][column] = load_bits_if(bin != NO_POINT, address);
    }
  }
}

#if DTYPE == FLOAT32
// Three TF32 products keep float32's precision. Tensor cores ignore the 13 low bits.
__device__ inline u32 get_high_bits(float value) { return __float_as_uint(value) & 0xffffe000u; }
__device__ inline u32 get_low_bits(float value) {
  return __float_as_uint(value - __uint_as_float(get_high_bits(value)));
}

__device__ inline void accumulate_products(Sums& sums, const Operands& operands) {
#pragma unroll
  for (int column = 0; column < COLUMNS_PER_LANE; column += 2)
#pragma unroll
    for (int pair = 0; pair < PAIR_COUNT; ++pair)
#pragma unroll
      for (int half = 0; half < SLOT_HALVES; ++half) {
        const float2 a = operands.feat[column][pair], b = operands.feat[column + 1][pair];
        const float u = __uint_as_float(operands.depth_bits[half][column]);
        const float v = __uint_as_float(operands.depth_bits[half][column + 1]);
        float2 &first = sums.first[half][pair], &second = sums.second[half][pair];
        run_mma_tf32(first, second, get_low_bits(a.x), get_low_bits(a.y), get_low_bits(b.x),
                     get_low_bits(b.y), get_high_bits(u), get_high_bits(v));
        run_mma_tf32(first, second, get_high_bits(a.x), get_high_bits(a.y), get_high_bits(b.x),
                     get_high_bits(b.y), get_low_bits(u), get_low_bits(v));
        run_mma_tf32(first, second, get_high_bits(a.x), get_high_bits(a.y), get_high_bits(b.x),
                     get_high_bits(b.y), get_high_bits(u), get_high_bits(v));
      }
}
#else
__device__ inline u32 to_mma_operand(Pair pair) { return DTYPE == FLOAT8 ? convert_float8_pair(pair) : pair; }

__device__ inline void accumulate_products(Sums& sums, const Operands& operands) {
  constexpr u32 FIRST_CHANNELS = 0x5410, SECOND_CHANNELS = 0x7632;
#pragma unroll
  for (int pair = 0; pair < PAIR_COUNT; ++pair) {
    const auto pack_feat = [&](int column, u32 selector) {
      return __byte_perm(to_mma_operand(operands.feat[column][pair]),
                         to_mma_operand(operands.feat[column + 1][pair]), selector);
    };
#pragma unroll
    for (int half = 0; half < SLOT_HALVES; ++half) {
      const u32* depth = operands.depth_bits[half];
      (DTYPE == BFLOAT16 ? run_mma_bf16 : run_mma_f16)(
          sums.first[half][pair], sums.second[half][pair], pack_feat(0, FIRST_CHANNELS),
          pack_feat(0, SECOND_CHANNELS), pack_feat(2, FIRST_CHANNELS), pack_feat(2, SECOND_CHANNELS),
          to_mma_operand(make_pair(depth[0], depth[1])), to_mma_operand(make_pair(depth[2], depth[3])));
    }
  }
}
#endif

__device__ inline bool is_finite(float value) { return value - value == 0; }

// A non-finite feature propagates to its channel in every slot, so checking one slot is sufficient.
__device__ inline bool has_non_finite_sum(const Sums& sums) {
  float probe = 0;
#pragma unroll
  for (int pair = 0; pair < PAIR_COUNT; ++pair) probe += sums.first[0][pair].x + sums.second[0][pair].x;
  return __any_sync(ALL_LANES, !is_finite(probe));
}

// Recomputes the sums so that a non-finite feature sets only its own cells to NaN, and the other cells stay
// bit-identical. The first pass counts the non-finite features per cell; the second adds the finite ones.
__device__ inline void recompute_non_finite_sums(Sums& sums, const Inputs& inputs, const Step* steps,
                                                 int step_count) {
  constexpr Element ONE = DTYPE == FLOAT32    ? 1
                          : DTYPE == FLOAT16  ? 0x3c00
                          : DTYPE == BFLOAT16 ? 0x3f80
                                              : 0x38;
  constexpr u32 ONE_BITS = DTYPE == FLOAT32 ? 0x3f800000 : u32(ONE);
  sums = {};
#pragma unroll 1
  for (int iteration = 0; iteration < 2 * step_count; ++iteration) {
    const bool is_counting = iteration < step_count;
    const Indices indices = load_indices(steps[is_counting ? iteration : iteration - step_count]);
    Operands operands;
    gather_operands(operands, inputs, indices);
#pragma unroll
    for (int column = 0; column < COLUMNS_PER_LANE; ++column) {
#pragma unroll
      for (Pair& pair : operands.feat[column]) {
        Element elements[2];
        memcpy(elements, &pair, sizeof pair);
#pragma unroll
        for (Element& value : elements) {
          const bool finite = is_finite(widen_element(value));
          value = is_counting ? (finite ? Element(0) : ONE) : (finite ? value : Element(0));
        }
        pair = make_pair(elements[0], elements[1]);
      }
#pragma unroll
      for (int half = 0; half < SLOT_HALVES; ++half)
        if (is_counting && indices.get_bin(half, column) != NO_POINT)
          operands.depth_bits[half][column] = ONE_BITS;
    }
    accumulate_products(sums, operands);
    if (iteration != step_count - 1) continue;
    const auto set_nan_if_counted = [](float2& counts) {
      const float nan = __uint_as_float(0x7fffffffu);
      counts = make_float2(counts.x > 0 ? nan : 0, counts.y > 0 ? nan : 0);
    };
#pragma unroll
    for (int half = 0; half < SLOT_HALVES; ++half)
#pragma unroll
      for (int pair = 0; pair < PAIR_COUNT; ++pair)
        set_nan_if_counted(sums.first[half][pair]), set_nan_if_counted(sums.second[half][pair]);
  }
}
