// Sums over runs of points, directly from the index arrays. A warp owns one run and writes its row once.
//
// In the forward pass, a run is a cell's interval and its points index rows of `feat`. In the backward pass,
// a run is a pixel's points, which index rows of the output gradient. A CUDA graph can be replayed on
// unvalidated arrays, so these kernels skip out-of-range indices.
#include "rows.cuh"

constexpr int POINTS_IN_FLIGHT = 4;  // for each of the warp's rows

struct Arguments {
  const Element *depth, *rows;
  Output* out;
  const int *ranks_depth, *ranks_row, *run_starts;
  const int *run_lengths, *ranks_out;  // forward only
  const Element* feat;                 // backward only, as are the remaining pointers
  float* products;                     // [channel tile, point]: each point's term of its depth gradient
  const int *depth_starts, *points_by_depth;
  Output* depth_gradient;
  u32 run_count, point_count, depth_count, row_count, out_count;
  int channels, channel_tile_count;
  float scale;
};

struct Point {
  u32 depth, row;
};

__device__ inline u32 get_run_index() {
  return blockIdx.x * (blockDim.x / WARP_SIZE) + threadIdx.x / WARP_SIZE;
}

__device__ inline void load_points(Point (&points)[POINTS_IN_FLIGHT], const Arguments& args, u32 first,
                                   u32 end) {
#pragma unroll
  for (int i = 0; i < POINTS_IN_FLIGHT; ++i) {
    const u32 point = first + i * ROWS_PER_WARP + get_row_in_warp();
    points[i] =
        point < end ? Point{u32(args.ranks_depth[point]), u32(args.ranks_row[point])} : Point{~0u, ~0u};
  }
}

// Stores the sum of depth * row over points [start, end). All lanes call `visit(point, row)` together.
template <class Visit>
__device__ inline void sum_run(const Arguments& args, u32 start, u32 end, u32 out_row, Visit visit) {
  float2 sums[PAIR_COUNT] = {};
  Point points[POINTS_IN_FLIGHT];
  load_points(points, args, start, end);
  for (u32 first = start; first < end; first += POINTS_IN_FLIGHT * ROWS_PER_WARP) {
    Element depths[POINTS_IN_FLIGHT] = {};
    Pair rows[POINTS_IN_FLIGHT][PAIR_COUNT] = {};
#pragma unroll
    for (int i = 0; i < POINTS_IN_FLIGHT; ++i)
      if (points[i].depth < args.depth_count && points[i].row < args.row_count) {
        depths[i] = args.depth[points[i].depth];
        load_row(rows[i], args.rows, points[i].row, args.channels);
      }
    load_points(points, args, first + POINTS_IN_FLIGHT * ROWS_PER_WARP, end);
#pragma unroll
    for (int i = 0; i < POINTS_IN_FLIGHT; ++i) {
      const float depth = widen_element(depths[i]);
#pragma unroll
      for (int pair = 0; pair < PAIR_COUNT; ++pair) {
        const float2 value = widen_pair(rows[i][pair]);
        sums[pair].x += depth * value.x, sums[pair].y += depth * value.y;
      }
      visit(first + i * ROWS_PER_WARP + get_row_in_warp(), rows[i]);
    }
  }
#pragma unroll
  for (float2& sum : sums)
#pragma unroll
    for (int distance = 1; distance < ROWS_PER_WARP; distance *= 2) {
      sum.x += __shfl_xor_sync(ALL_LANES, sum.x, distance);
      sum.y += __shfl_xor_sync(ALL_LANES, sum.y, distance);
    }
  if (get_row_in_warp() == 0 && out_row < args.out_count)
    store_row(args.out, out_row, args.channels, sums, args.scale);
}

// The caller zeroes the cells that have no interval.
extern "C" __global__ void pool_intervals(const Arguments args) {
  if (get_run_index() >= args.run_count) return;
  const u32 start = args.run_starts[get_run_index()], length = args.run_lengths[get_run_index()];
  if (start >= args.point_count || length > args.point_count - start) return;
  sum_run(args, start, start + length, args.ranks_out[start], [](u32, const Pair(&)[PAIR_COUNT]) {});
}

extern "C" __global__ void compute_feat_gradients(const Arguments args) {
  const u32 pixel = get_run_index();
  if (pixel >= args.run_count) return;
  const u32 start = args.run_starts[pixel], end = args.run_starts[pixel + 1];
  Pair feat[PAIR_COUNT];
  load_row(feat, args.feat, pixel, args.channels);
  sum_run(args, start, end, pixel, [&](u32 point, const Pair(&gradient)[PAIR_COUNT]) {
    float product = 0;
#pragma unroll
    for (int pair = 0; pair < PAIR_COUNT; ++pair) {
      const float2 feat_pair = widen_pair(feat[pair]), gradient_pair = widen_pair(gradient[pair]);
      if (is_in_row(get_channel(pair), args.channels)) product += feat_pair.x * gradient_pair.x;
      if (is_in_row(get_channel(pair) + 1, args.channels)) product += feat_pair.y * gradient_pair.y;
    }
#pragma unroll
    for (int distance = ROWS_PER_WARP; distance < WARP_SIZE; distance *= 2)
      product += __shfl_xor_sync(ALL_LANES, product, distance);
    if (get_lane_in_row() == 0 && point < end)
      args.products[u64(blockIdx.y) * args.point_count + point] = product;
  });
}

// A thread owns one depth value. In a camera's map, at most one point refers to it.
extern "C" __global__ void compute_depth_gradients(const Arguments args) {
  const u32 rank = blockIdx.x * blockDim.x + threadIdx.x;
  if (rank >= args.depth_count) return;
  float sum = 0;
  for (int i = args.depth_starts[rank], end = args.depth_starts[rank + 1]; i < end; ++i)
    for (int channel_tile = 0; channel_tile < args.channel_tile_count; ++channel_tile)
      sum += args.products[u64(channel_tile) * args.point_count + args.points_by_depth[i]];
  args.depth_gradient[rank] = narrow_element(sum * args.scale);
}
