// One step of a tile's matrix product on tensor cores: 64 terms, from shared memory.
//
// Macros: FRAGMENTS of 16 pixels for each warp, and CHANNEL_TILES of 64 output channels.
// A stage holds the tile's pixels and then its weights, in rows of 128 bytes, swizzled to avoid bank
// conflicts. Hopper's warpgroup instructions read the same layout and leave the sums in the same lanes.
#pragma once
#include "layer.cuh"

constexpr int WARPS_PER_BLOCK = 4;  // one warpgroup
constexpr int THREADS_PER_BLOCK = WARPS_PER_BLOCK * WARP_SIZE;
constexpr int FRAGMENT_PIXELS = 16;
constexpr int TILE_PIXELS = WARPS_PER_BLOCK * FRAGMENTS * FRAGMENT_PIXELS;
constexpr int STEP_TERMS = 64, INSTRUCTION_TERMS = 16;
constexpr int ROW_BYTES = STEP_TERMS * sizeof(half_bits);
constexpr int CHANNEL_TILE_BYTES = CHANNEL_TILE_SIZE * ROW_BYTES;
constexpr int WEIGHTS_OFFSET = TILE_PIXELS * ROW_BYTES;
constexpr int STAGE_BYTES = WEIGHTS_OFFSET + CHANNEL_TILES * CHANNEL_TILE_BYTES;
constexpr int SUMS_PER_CHANNEL_TILE = FRAGMENT_PIXELS * CHANNEL_TILE_SIZE / WARP_SIZE;

__device__ inline u32 get_swizzled_offset(int row, int byte) {
  return row * ROW_BYTES + (byte ^ (row % 8 * 16));
}

__device__ inline int get_fragment_row(int fragment) {
  return (fragment * WARPS_PER_BLOCK + threadIdx.x / WARP_SIZE) * FRAGMENT_PIXELS;
}

struct TileSums {
  float sums[FRAGMENTS][CHANNEL_TILES * SUMS_PER_CHANNEL_TILE];

  // A lane holds two rows of each fragment, and two chunks of each channel tile in those rows. The weight
  // columns are permuted so that a chunk is 8 consecutive channels and is stored without a shuffle.
  static constexpr int ROWS = 2 * FRAGMENTS, CHUNKS = 2 * CHANNEL_TILES;
  static __device__ int get_tile_row(int row) {
    return get_fragment_row(row / 2) + row % 2 * 8 + get_lane_index() / 4;
  }
  static __device__ int get_tile_channel(int chunk) {
    return chunk * (CHANNEL_TILE_SIZE / 2) + get_lane_index() % 4 * CHUNK_CHANNELS;
  }

  __device__ float& get_sum(int row, int chunk, int channel) {
    return sums[row / 2][chunk * 16 + channel / 2 * 4 + row % 2 * 2 + channel % 2];
  }

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  static __device__ void synchronize_stage() {
    fence_async_proxy();
    __syncthreads();
  }

  template <typename Work>
  __device__ void accumulate_stage(u32 stage, Work overlapped_work) {
    const u32 pixels = stage / 16, weights = pixels + WEIGHTS_OFFSET / 16;
    fence_registers();
    fence_warpgroup();
#pragma unroll
    for (int byte = 0; byte < ROW_BYTES; byte += INSTRUCTION_TERMS * sizeof(half_bits))
#pragma unroll
      for (int fragment = 0; fragment < FRAGMENTS; ++fragment)
        multiply_warpgroup<CHANNEL_TILES * CHANNEL_TILE_SIZE>(
            sums[fragment], pixels + (fragment * WARPS_PER_BLOCK * FRAGMENT_PIXELS * ROW_BYTES + byte) / 16,
            weights + byte / 16);
    commit_warpgroup();
    overlapped_work();
    wait_for_warpgroup();
    fence_registers();
  }

  __device__ void fence_registers() {
#pragma unroll
    for (int fragment = 0; fragment < FRAGMENTS; ++fragment)
#pragma unroll
      for (int i = 0; i < CHANNEL_TILES * SUMS_PER_CHANNEL_TILE; ++i) fence_register(sums[fragment][i]);
  }
#else
  static __device__ void synchronize_stage() { __syncthreads(); }

  template <typename Work>
  __device__ void accumulate_stage(u32 stage, Work overlapped_work) {
    overlapped_work();
    const int lane = get_lane_index();
#pragma unroll
    for (int byte = 0; byte < ROW_BYTES; byte += INSTRUCTION_TERMS * sizeof(half_bits)) {
      uint4 pixels[FRAGMENTS];
#pragma unroll
      for (int fragment = 0; fragment < FRAGMENTS; ++fragment)
        pixels[fragment] = load_four_matrices(
            stage + get_swizzled_offset(get_fragment_row(fragment) + lane % 16, byte + lane / 16 * 16));
#pragma unroll
      for (int column = 0; column < CHANNEL_TILES * CHANNEL_TILE_SIZE; column += 16) {
        const int row = column + lane / 16 * 8 + lane % 8;
        const uint4 weights =
            load_four_matrices(stage + WEIGHTS_OFFSET + get_swizzled_offset(row, byte + lane / 8 % 2 * 16));
#pragma unroll
        for (int fragment = 0; fragment < FRAGMENTS; ++fragment) {
          multiply_16x8x16(sums[fragment] + column / 2, pixels[fragment], weights.x, weights.y);
          multiply_16x8x16(sums[fragment] + column / 2 + 4, pixels[fragment], weights.z, weights.w);
        }
      }
    }
  }
#endif
};
