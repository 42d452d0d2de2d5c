// Transposes each matrix of a batch, to convert between channels-first and channels-last. A block owns one
// square tile of a matrix. ELEMENT_BYTES is the size of an element.
#include "common.cuh"

#if ELEMENT_BYTES == 2
using Element = u16;
#else
using Element = u32;
#endif

constexpr int TILE_SIZE = WARP_SIZE, WARPS_PER_BLOCK = 4;

struct Arguments {
  const Element* source;  // [batch, row, column]
  Element* out;           // [batch, column, row]
  u32 rows, columns;
};

extern "C" __global__ void transpose_matrices(const Arguments args) {
  __shared__ Element tile[TILE_SIZE][TILE_SIZE + 4 / ELEMENT_BYTES];  // padded to avoid bank conflicts
  const u32 tile_columns = (args.columns + TILE_SIZE - 1) / TILE_SIZE,
            tile_rows = (args.rows + TILE_SIZE - 1) / TILE_SIZE;
  const u32 left = blockIdx.x % tile_columns * TILE_SIZE,
            top = blockIdx.x / tile_columns % tile_rows * TILE_SIZE;
  const u64 matrix_offset = u64(blockIdx.x / tile_columns / tile_rows) * args.rows * args.columns;
  const u32 warp = threadIdx.x / WARP_SIZE, lane = get_lane_index();

  // An out-of-bounds index is clamped to the last row or column.
  const Element* const source = args.source + matrix_offset + min(left + lane, args.columns - 1);
#pragma unroll
  for (u32 i = 0; i < TILE_SIZE; i += WARPS_PER_BLOCK)
    tile[warp + i][lane] = source[u64(min(top + warp + i, args.rows - 1)) * args.columns];
  __syncthreads();
  if (top + lane >= args.rows) return;
  Element* const out = args.out + matrix_offset + top + lane;
#pragma unroll
  for (u32 i = 0; i < TILE_SIZE; i += WARPS_PER_BLOCK)
    if (left + warp + i < args.columns) out[u64(left + warp + i) * args.rows] = tile[lane][warp + i];
}
