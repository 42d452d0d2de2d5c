// Layers that reduce a window of each channel separately: pooling, resizing and depthwise convolution.
//
// Macros: those of chunk_loop.cuh and activation.cuh, REDUCTION, ROW_TAPS and COLUMN_TAPS.
#include "chunk_loop.cuh"

enum ReductionType { MAXIMUM, WEIGHTED_SUM, DEPTHWISE };

struct AxisTaps {
  const int* coordinates;  // [output, tap]; negative for padding
  const float* weights;    // [output, tap]; WEIGHTED_SUM only
  int source_size;
};

struct ResampleArguments {
  Layer layer;
  FastDivisor channel_tiles;
  const half_bits* source;
  AxisTaps rows, columns;
  const half_bits* weights;  // [tap, channel]; DEPTHWISE only, like `bias` and `residual`
  const float* bias;
  const half_bits* residual;  // or null
};

__device__ inline Chunk load_initial_value(const ResampleArguments& arguments, int pixel, int channel) {
  Chunk initial;
  if constexpr (REDUCTION == DEPTHWISE) {
    initial = Chunk::load(arguments.bias + channel);
    Chunk residual = arguments.residual
                         ? Chunk::load(arguments.residual + pixel * arguments.layer.channel_count + channel)
                         : Chunk{};
    for (int i = 0; i < CHUNK_CHANNELS; ++i) initial[i] += residual[i];
  } else {
    for (int i = 0; i < CHUNK_CHANNELS; ++i)
      initial[i] = REDUCTION == MAXIMUM ? -__int_as_float(0x7f800000) : 0.0f;
  }
  return initial;
}

extern "C" __global__ void __launch_bounds__(THREADS_PER_BLOCK)
    resample_window(const __grid_constant__ ResampleArguments arguments) {
  constexpr int ROWS_UNROLLED = ROW_TAPS * COLUMN_TAPS <= 9 ? ROW_TAPS : 1;
  constexpr int COLUMNS_UNROLLED = COLUMN_TAPS <= 8 ? COLUMN_TAPS : 4;
  update_layer(arguments.layer, arguments.channel_tiles, [&](int pixel, int channel) {
    const Position position = arguments.layer.grid.get_position(pixel);
    Chunk result = load_initial_value(arguments, pixel, channel);
#pragma unroll ROWS_UNROLLED
    for (int tap_y = 0; tap_y < ROW_TAPS; ++tap_y) {
#pragma unroll COLUMNS_UNROLLED
      for (int tap_x = 0; tap_x < COLUMN_TAPS; ++tap_x) {
        const int row_tap = position.row * ROW_TAPS + tap_y,
                  column_tap = position.column * COLUMN_TAPS + tap_x;
        const int row = __ldg(arguments.rows.coordinates + row_tap),
                  column = __ldg(arguments.columns.coordinates + column_tap);
        const int source_pixel =
            (position.camera * arguments.rows.source_size + row) * arguments.columns.source_size + column;
        const bool is_padding = REDUCTION == DEPTHWISE && (row < 0 || column < 0);
        uint4 halves = make_uint4(0, 0, 0, 0);
        if (!is_padding)
          halves = *reinterpret_cast<const uint4*>(arguments.source +
                                                   source_pixel * arguments.layer.channel_count + channel);
        Chunk values = Chunk::from_halves(halves);
        if constexpr (REDUCTION == MAXIMUM) {
          for (int i = 0; i < CHUNK_CHANNELS; ++i) result[i] = max_propagate_nan(result[i], values[i]);
        } else if constexpr (REDUCTION == WEIGHTED_SUM) {
          const float weight =
              __ldg(arguments.rows.weights + row_tap) * __ldg(arguments.columns.weights + column_tap);
          for (int i = 0; i < CHUNK_CHANNELS; ++i) result[i] += weight * values[i];
        } else {
          Chunk weights = Chunk::load(
              arguments.weights + (tap_y * COLUMN_TAPS + tap_x) * arguments.layer.channel_count + channel);
          for (int i = 0; i < CHUNK_CHANNELS; ++i) result[i] += weights[i] * values[i];
        }
      }
    }
    return result;
  });
}
