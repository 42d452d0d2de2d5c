// One pass of a separable filter in fixed point, from bytes to bytes. A thread owns one pixel of `out`.
// Macro: FRACTION_BITS.
#include "common.cuh"

struct FilterArguments {
  const u8* image;
  const int* first_indices;  // [output index]: the first input index along the filtered axis
  const int* weights;        // [output index, tap]
  u8* out;                   // RGB
  int rows, columns, tap_count, is_vertical, image_columns, channel_count;
  int channel_offsets[3];  // of red, green and blue within a pixel of `image`
};

extern "C" __global__ void filter_axis(const FilterArguments arguments) {
  const int pixel = blockIdx.x * blockDim.x + threadIdx.x;
  if (pixel >= arguments.rows * arguments.columns) return;
  const int row = pixel / arguments.columns, column = pixel % arguments.columns;
  const int index = arguments.is_vertical ? row : column, first = arguments.first_indices[index];
  const int start = arguments.is_vertical ? first * arguments.image_columns + column
                                          : row * arguments.image_columns + first;
  const int step = (arguments.is_vertical ? arguments.image_columns : 1) * arguments.channel_count;
  const u8* source = arguments.image + start * arguments.channel_count;

  constexpr int ROUNDING_OFFSET = 1 << (FRACTION_BITS - 1);
  int sums[3] = {ROUNDING_OFFSET, ROUNDING_OFFSET, ROUNDING_OFFSET};
  for (int tap = 0; tap < arguments.tap_count; ++tap, source += step) {
    const int weight = arguments.weights[index * arguments.tap_count + tap];
#pragma unroll
    for (int colour = 0; colour < 3; ++colour)
      sums[colour] += weight * source[arguments.channel_offsets[colour]];
  }
#pragma unroll
  for (int colour = 0; colour < 3; ++colour) {
    arguments.out[3 * pixel + colour] = min(max(sums[colour] >> FRACTION_BITS, 0), 255);
  }
}
