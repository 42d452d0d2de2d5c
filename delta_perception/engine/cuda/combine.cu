// A sum or product of single source pixels: addition, gating, concatenation, cropping, nearest upsampling.
//
// Macros: those of chunk_loop.cuh and activation.cuh, TERMS and IS_PRODUCT.
#include "chunk_loop.cuh"

constexpr int MAX_TERMS = 16;

struct TermArguments {
  const half_bits* source;
  const int *rows, *columns;  // source coordinates, negative for padding; null for the identity
  const float* scale;         // [output channel], zero outside the term
  int height, width, channel_count;
  int output_start, output_end;  // the range of output channels
  int source_start, source_step;

  __device__ Chunk read_chunk(const GridDivisors& grid, int pixel, int channel) const {
    Chunk values = {};
    if (rows) {
      const Position position = grid.get_position(pixel);
      const int row = __ldg(rows + position.row), column = __ldg(columns + position.column);
      if (row < 0 || column < 0) return values;
      pixel = (position.camera * height + row) * width + column;
    }
    const half_bits* halves = source + pixel * channel_count + source_start;
    if (source_step == 1 && (source_start - output_start) % CHUNK_CHANNELS == 0)
      return Chunk::load(halves + channel - output_start);
#pragma unroll
    for (int i = 0; i < CHUNK_CHANNELS; ++i)
      if (channel + i >= output_start && channel + i < output_end)
        values[i] = to_float(halves[(channel + i - output_start) * source_step]);
    return values;
  }
};

struct CombineArguments {
  Layer layer;
  FastDivisor channel_tiles;
  const float* bias;
  TermArguments terms[MAX_TERMS];
};

extern "C" __global__ void __launch_bounds__(THREADS_PER_BLOCK)
    combine_terms(const __grid_constant__ CombineArguments arguments) {
  update_layer(arguments.layer, arguments.channel_tiles, [&](int pixel, int channel) {
    Chunk result;
    for (int i = 0; i < CHUNK_CHANNELS; ++i) result[i] = IS_PRODUCT ? 1.0f : 0.0f;
#pragma unroll
    for (int index = 0; index < TERMS; ++index) {
      const TermArguments& term = arguments.terms[index];
      if (channel + CHUNK_CHANNELS <= term.output_start || channel >= term.output_end) continue;
      Chunk values = term.read_chunk(arguments.layer.grid, pixel, channel),
            scale = Chunk::load(term.scale + channel);
      for (int i = 0; i < CHUNK_CHANNELS; ++i)
        result[i] = IS_PRODUCT ? result[i] * scale[i] * values[i] : result[i] + scale[i] * values[i];
    }
    Chunk bias = Chunk::load(arguments.bias + channel);
    for (int i = 0; i < CHUNK_CHANNELS; ++i) result[i] += bias[i];
    return result;
  });
}
