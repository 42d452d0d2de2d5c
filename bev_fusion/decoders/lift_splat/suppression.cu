// Non-maximum suppression of rotated boxes, sorted by descending score. Both kernels use MAX_BOXES threads.
//
// In `find_overlaps` a block owns one box, and each thread tests it against another. In `suppress_boxes` one
// warp then iterates over the boxes in order, and each lane owns the bits of 32 of them.
#include "common.cuh"

constexpr int WORDS = MAX_BOXES / WARP_SIZE;

struct Box {
  float x, y, z, length, width, height, yaw, score, label;
};

struct Arguments {
  Box* boxes;
  const float* factors;  // by label
  u32* overlaps;         // [box, word]: a bit for each lower-scoring box that it would suppress
  int count;
  float max_overlap;
};

__device__ inline float clamp_symmetric(float value, float limit) {
  return fminf(fmaxf(value, -limit), limit);
}

// The mean of `clamp_symmetric(y, limit)` for y uniform between `from` and `to`.
__device__ inline float compute_clamped_mean(float from, float to, float limit) {
  const float low = fminf(from, to), high = fmaxf(from, to);
  const float clamped_low = clamp_symmetric(low, limit), clamped_high = clamp_symmetric(high, limit);
  if (clamped_low == clamped_high) return clamped_low;
  const float above = fmaxf(high - limit, 0.f), below = fmaxf(-limit - low, 0.f);
  return ((clamped_high - clamped_low) * (clamped_high + clamped_low) / 2 + limit * (above - below)) /
         (high - low);
}

// The outline of `box`, clamped to `other` in the frame of `other`, encloses exactly their intersection.
// Unlike polygon clipping, this needs no special case for coincident edges.
__device__ inline float compute_intersection_area(const Box& box, const Box& other) {
  const float c = cosf(other.yaw), s = sinf(other.yaw), dx = box.x - other.x, dy = box.y - other.y;
  const float relative_cos = cosf(box.yaw - other.yaw), relative_sin = sinf(box.yaw - other.yaw);
  auto compute_corner = [&](int index) {
    const float longitudinal = box.length * ((index + 1) & 2 ? 0.5f : -0.5f);
    const float lateral = box.width * (index & 2 ? 0.5f : -0.5f);
    return float2{c * dx + s * dy + relative_cos * longitudinal - relative_sin * lateral,
                  c * dy - s * dx + relative_sin * longitudinal + relative_cos * lateral};
  };
  float area = 0;
#pragma unroll
  for (int edge = 0; edge < 4; ++edge) {
    const float2 from = compute_corner(edge), to = compute_corner(edge + 1);
    const float left = clamp_symmetric(from.x, other.length / 2),
                right = clamp_symmetric(to.x, other.length / 2);
    if (left == right) continue;
    auto interpolate_y = [&](float x) { return from.y + (x - from.x) / (to.x - from.x) * (to.y - from.y); };
    area += (right - left) * compute_clamped_mean(interpolate_y(left), interpolate_y(right), other.width / 2);
  }
  return fabsf(area);
}

__device__ inline Box load_scaled_box(const Arguments& a, int index) {
  Box box = a.boxes[index];
  const float factor = a.factors[int(box.label)];
  box.length *= factor, box.width *= factor;
  return box;
}

extern "C" __global__ void __launch_bounds__(MAX_BOXES) find_overlaps(const Arguments a) {
  const int higher = blockIdx.x, lower = threadIdx.x;
  bool overlaps = false;
  if (higher < lower && lower < a.count && a.boxes[higher].score > 0 && a.boxes[lower].score > 0) {
    const Box box = load_scaled_box(a, higher), other = load_scaled_box(a, lower);
    const float intersection = compute_intersection_area(box, other);
    overlaps =
        intersection > a.max_overlap * (box.length * box.width + other.length * other.width - intersection);
  }
  const u32 word = __ballot_sync(ALL_LANES, overlaps);
  if (get_lane_index() == 0) a.overlaps[higher * WORDS + lower / WARP_SIZE] = word;
}

extern "C" __global__ void __launch_bounds__(MAX_BOXES) suppress_boxes(const Arguments a) {
  __shared__ u32 overlaps[MAX_BOXES * WORDS];
  __shared__ u32 suppressed[WORDS];
  const int thread = threadIdx.x;
  for (int index = thread; index < a.count * WORDS; index += MAX_BOXES) overlaps[index] = a.overlaps[index];
  __syncthreads();
  if (thread < WARP_SIZE) {
    u32 word = 0;
    for (int box = 0; box < a.count; ++box) {
      const u32 row = overlaps[box * WORDS + thread % WORDS];
      if (!(__shfl_sync(ALL_LANES, word, box / WARP_SIZE) >> box % WARP_SIZE & 1)) word |= row;
    }
    if (thread < WORDS) suppressed[thread] = word;
  }
  __syncthreads();
  if (thread < a.count && suppressed[thread / WARP_SIZE] >> get_lane_index() & 1) a.boxes[thread].score = 0;
}
