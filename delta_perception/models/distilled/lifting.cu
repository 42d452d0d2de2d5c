// Converts the image network's changed pixels to depth and context. A thread owns one pixel. `lifting.py` has
// the formulas.
#include "common.cuh"

struct LiftArguments {
  const half_bits* logits;  // [pixel, pitch]: the bins, and then the context's channels
  const bool* recomputed;   // [pixel]
  const bool* valid_mask;   // [pixel]
  half_bits* depth;         // [camera, bin, pixel of the camera]
  half_bits* context;       // [pixel, channel]
  bool* active;             // [pixel]
  bool* changed;            // [pixel]
  int pixel_count, pixels_per_camera, pitch;
  float score_cutoff;
};

__device__ inline half_bits to_half(float value) { return half_bits(pack_halves(value, 0.0f)); }

extern "C" __global__ void lift_changes(const __grid_constant__ LiftArguments arguments) {
  const int pixel = blockIdx.x * blockDim.x + threadIdx.x;
  if (pixel >= arguments.pixel_count) return;
  arguments.changed[pixel] = false;
  if (!arguments.recomputed[pixel]) return;

  const half_bits* logits = arguments.logits + u64(pixel) * arguments.pitch;
  const bool is_valid = arguments.valid_mask[pixel];
  bool active = false;
#pragma unroll
  for (int channel = 0; channel < CHANNELS; ++channel) {
    const float score = 1.0f / (1.0f + __expf(-to_float(logits[BINS + channel]))) - arguments.score_cutoff;
    const bool is_positive = is_valid && score > 0.0f;  // false for NaN
    arguments.context[u64(pixel) * CHANNELS + channel] = to_half(is_positive ? score : 0.0f);
    active |= is_positive;
  }
  if (!active && !arguments.active[pixel]) return;
  arguments.active[pixel] = active;
  arguments.changed[pixel] = true;

  float weights[BINS], max_logit = -65504.0f, sum = 0.0f;
#pragma unroll
  for (int bin = 0; bin < BINS; ++bin) max_logit = fmaxf(max_logit, weights[bin] = to_float(logits[bin]));
#pragma unroll
  for (int bin = 0; bin < BINS; ++bin) sum += weights[bin] = __expf(weights[bin] - max_logit);
  const int camera = pixel / arguments.pixels_per_camera;
  half_bits* depth = arguments.depth + u64(camera) * (BINS - 1) * arguments.pixels_per_camera + pixel;
#pragma unroll
  for (int bin = 0; bin < BINS; ++bin)
    depth[u64(bin) * arguments.pixels_per_camera] = to_half(active ? weights[bin] / sum : 0.0f);
}
