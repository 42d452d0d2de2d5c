// Convolution + bias + residual + activation + truncation, as an implicit GEMM over a list of pixels.
//
// A tile is TILE_PIXELS listed pixels by CHANNEL_TILES channel tiles, and one block owns it. Blocks are
// persistent and stride over the tiles; the block count is a multiple of `tile_columns`, so each block keeps
// its output channels. Terms are always added in the same order, so the tile shape never changes a result.
//
// Macros: those of tile_product.cuh and activation.cuh, STAGES in the pipeline, and GATHER.
#include "tile_product.cuh"

enum GatherMode { SAME_PIXEL, WINDOW, NARROW_WINDOW, DILATED_INPUT_WINDOW };

struct ConvolutionAxis {
  int size, stride, padding, dilation;
  FastDivisor input_dilation;
};

struct ConvolutionArguments {
  Layer layer;
  const half_bits* source;
  const half_bits* residual;  // or null
  const half_bits* weights;   // [step, channel tile], in the layout of a stage
  const float* bias;
  const int* first_channels;  // [channel tile]: first input channel if grouped; else null
  ConvolutionAxis rows, columns;
  FastDivisor channels_per_tap, taps_per_row, tile_columns;
  int source_channel_count, tap_count, step_count;
};

// Each thread copies the same channels of several of the tile's pixels. A single warp issues an instruction
// about every three cycles, so addresses are computed once per tap and then only incremented.
struct PixelGather {
  static constexpr int COPY_CHANNELS = GATHER == NARROW_WINDOW ? CHUNK_CHANNELS / 2 : CHUNK_CHANNELS;
  static constexpr int COPIES_PER_ROW = STEP_TERMS / COPY_CHANNELS,
                       ROWS_PER_PASS = THREADS_PER_BLOCK / COPIES_PER_ROW;
  static constexpr int ROWS = TILE_PIXELS / ROWS_PER_PASS;
  static constexpr int PADDING_OFFSET = -CHUNK_CHANNELS;
  int start[ROWS], top[ROWS], left[ROWS], offset[ROWS];
  int term = threadIdx.x % COPIES_PER_ROW * COPY_CHANNELS, tap_end = 0;
  const half_bits* channels;

  static __device__ int get_tile_row(int row) { return row * ROWS_PER_PASS + threadIdx.x / COPIES_PER_ROW; }

  __device__ void set_pixel(const ConvolutionArguments& arguments, int row, int pixel) {
    if constexpr (GATHER != SAME_PIXEL) {
      const Position position = arguments.layer.grid.get_position(pixel);
      top[row] = position.row * arguments.rows.stride - arguments.rows.padding;
      left[row] = position.column * arguments.columns.stride - arguments.columns.padding;
      pixel = position.camera * arguments.rows.size * arguments.columns.size;
      if constexpr (GATHER != DILATED_INPUT_WINDOW) pixel += top[row] * arguments.columns.size + left[row];
    }
    start[row] = pixel * arguments.source_channel_count;
  }

  __device__ void begin_tap(const ConvolutionArguments& arguments, const half_bits* source) {
    const int tap = arguments.channels_per_tap.divide(term), tap_row = arguments.taps_per_row.divide(tap);
    const int row_offset = tap_row * arguments.rows.dilation,
              column_offset = (tap - tap_row * arguments.taps_per_row.value) * arguments.columns.dilation;
    const int tap_offset =
        (row_offset * arguments.columns.size + column_offset) * arguments.source_channel_count;
    channels = source + (term - tap * arguments.channels_per_tap.value);
    tap_end = (tap + 1) * arguments.channels_per_tap.value;
#pragma unroll
    for (int row = 0; row < ROWS; ++row) {
      bool is_inside = tap < arguments.tap_count;
      int source_offset = start[row];
      if constexpr (GATHER == DILATED_INPUT_WINDOW) {
        const int y = arguments.rows.input_dilation.divide(max(0, top[row] + row_offset));
        const int x = arguments.columns.input_dilation.divide(max(0, left[row] + column_offset));
        is_inside &=
            y * arguments.rows.input_dilation.value == top[row] + row_offset && y < arguments.rows.size;
        is_inside &= x * arguments.columns.input_dilation.value == left[row] + column_offset &&
                     x < arguments.columns.size;
        source_offset += (y * arguments.columns.size + x) * arguments.source_channel_count;
      } else if constexpr (GATHER != SAME_PIXEL) {
        is_inside &= u32(top[row] + row_offset) < u32(arguments.rows.size) &&
                     u32(left[row] + column_offset) < u32(arguments.columns.size);
        source_offset += tap_offset;
      }
      offset[row] = is_inside ? source_offset : PADDING_OFFSET;
    }
  }

  __device__ void copy_step(const ConvolutionArguments& arguments, const half_bits* source, u32 stage) {
    if (GATHER == NARROW_WINDOW || term >= tap_end) begin_tap(arguments, source);
    const u32 target = stage + get_swizzled_offset(get_tile_row(0), threadIdx.x % COPIES_PER_ROW *
                                                                        COPY_CHANNELS * sizeof(half_bits));
#pragma unroll
    for (int row = 0; row < ROWS; ++row)
      copy_async<COPY_CHANNELS * sizeof(half_bits)>(target + row * ROWS_PER_PASS * ROW_BYTES,
                                                    channels + offset[row], offset[row] != PADDING_OFFSET);
    term += STEP_TERMS, channels += STEP_TERMS;
  }
};

// `weights` points to this thread's first 16 bytes of the step.
__device__ inline void copy_weights(const char* weights, u32 stage) {
#pragma unroll
  for (int byte = 0; byte < CHANNEL_TILES * CHANNEL_TILE_BYTES; byte += THREADS_PER_BLOCK * 16)
    copy_async<16>(stage + WEIGHTS_OFFSET + threadIdx.x * 16 + byte, weights + byte);
}

// This lane's part of the tile's output.
struct TileOutput {
  static constexpr int ROWS = TileSums::ROWS, CHUNKS = TileSums::CHUNKS;
  static constexpr bool PREVIOUS_FITS_REGISTERS = FRAGMENTS * CHANNEL_TILES <= 2;
  int pixels[ROWS], first_channel;
  bool is_listed[ROWS];
  float thresholds[ROWS];
  uint4 previous[ROWS][CHUNKS];

  __device__ int get_channel(int chunk) const { return first_channel + TileSums::get_tile_channel(chunk); }
  __device__ int get_offset(const Layer& layer, int row, int chunk) const {
    return pixels[row] * layer.channel_count + get_channel(chunk);
  }
  __device__ bool is_valid(const Layer& layer, int row, int chunk) const {
    return is_listed[row] && get_channel(chunk) < layer.channel_count;
  }

  __device__ uint4 load_chunk(const Layer& layer, const half_bits* tensor, int row, int chunk) const {
    return is_valid(layer, row, chunk) ? load_ordered(tensor + get_offset(layer, row, chunk))
                                       : make_uint4(0, 0, 0, 0);
  }

  __device__ void fetch_previous(const Layer& layer, bool to_registers) {
#pragma unroll
    for (int i = 0; i < ROWS * CHUNKS; ++i) {
      const int row = i / CHUNKS, chunk = i % CHUNKS;
      if (to_registers)
        previous[row][chunk] = load_chunk(layer, layer.state, row, chunk);
      else if (is_valid(layer, row, chunk))
        prefetch_to_l2(layer.state + get_offset(layer, row, chunk));
    }
  }

  // Initializes `sums` with the bias and the residual, whose loads then overlap the gather.
  __device__ void initialize_sums(const ConvolutionArguments& arguments, TileSums& sums) {
    const Layer& layer = arguments.layer;
    if (layer.thresholds) {
      fetch_previous(layer, PREVIOUS_FITS_REGISTERS);
#pragma unroll
      for (int row = 0; row < ROWS; ++row) thresholds[row] = layer.get_threshold(pixels[row]);
    }
    uint4 residuals[ROWS][CHUNKS] = {};
    if (arguments.residual) {
#pragma unroll
      for (int i = 0; i < ROWS * CHUNKS; ++i)
        residuals[i / CHUNKS][i % CHUNKS] = load_chunk(layer, arguments.residual, i / CHUNKS, i % CHUNKS);
    }
#pragma unroll
    for (int chunk = 0; chunk < CHUNKS; ++chunk) {
      Chunk bias = Chunk::load(arguments.bias + get_channel(chunk));
#pragma unroll
      for (int row = 0; row < ROWS; ++row) {
        Chunk residual = Chunk::from_halves(residuals[row][chunk]);
#pragma unroll
        for (int i = 0; i < CHUNK_CHANNELS; ++i) sums.get_sum(row, chunk, i) = bias[i] + residual[i];
      }
    }
  }

  __device__ void store_results(const Layer& layer, TileSums& sums, u32 frame, u32& max_magnitude) {
    if (layer.thresholds && !PREVIOUS_FITS_REGISTERS) fetch_previous(layer, true);
    int lane_pixel = 0;
    bool lane_changed = false;
#pragma unroll
    for (int row = 0; row < ROWS; ++row) {
      bool changed = false;
#pragma unroll
      for (int channel_tile = 0; channel_tile < CHANNEL_TILES; ++channel_tile)
        changed |= store_channel_tile(layer, sums, row, channel_tile, max_magnitude);
      const bool is_owner = changed && get_lane_index() % 4 == row;
      lane_pixel |= is_owner * pixels[row], lane_changed |= is_owner;
    }
    if (layer.thresholds) layer.notify_readers(lane_pixel, lane_changed, frame);
  }

  // Four adjacent lanes hold a channel tile. Returns whether it was stored.
  __device__ bool store_channel_tile(const Layer& layer, TileSums& sums, int row, int channel_tile,
                                     u32& max_magnitude) const {
    uint4 current[2];
    bool should_store = !layer.thresholds;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int chunk = 2 * channel_tile + half;
      Chunk values;
#pragma unroll
      for (int i = 0; i < CHUNK_CHANNELS; ++i) values[i] = sums.get_sum(row, chunk, i);
      current[half] = values.apply_activation(layer.activation);
      if (layer.thresholds)
        should_store |=
            is_valid(layer, row, chunk) && has_changed(current[half], previous[row][chunk], thresholds[row]);
    }
    should_store = __ballot_sync(ALL_LANES, should_store) >> (get_lane_index() & ~3) & 0xf;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (should_store && is_valid(layer, row, 2 * channel_tile + half)) {
        *reinterpret_cast<uint4*>(layer.state + get_offset(layer, row, 2 * channel_tile + half)) =
            current[half];
        max_magnitude = update_max_magnitude(max_magnitude, current[half]);
      }
    }
    return should_store;
  }
};

// Limited by the registers that the sums occupy.
constexpr int BLOCKS_PER_MULTIPROCESSOR = 4 - FRAGMENTS * CHANNEL_TILES / 2;

extern "C" __global__ void __launch_bounds__(THREADS_PER_BLOCK, BLOCKS_PER_MULTIPROCESSOR)
    convolve_pixels(const __grid_constant__ ConvolutionArguments arguments) {
  extern __shared__ __align__(1024) char pipeline[];
  const Layer& layer = arguments.layer;
  const u32 stages = get_shared_address(pipeline);
  const int first_tile = arguments.tile_columns.divide(blockIdx.x),
            tile_stride = arguments.tile_columns.divide(gridDim.x);
  const int first_channel_tile = (blockIdx.x - first_tile * arguments.tile_columns.value) * CHANNEL_TILES;
  const half_bits* source =
      arguments.source + (arguments.first_channels ? arguments.first_channels[first_channel_tile] : 0);
  const int step_bytes = arguments.tile_columns.value * CHANNEL_TILES * CHANNEL_TILE_BYTES;

  // These were evicted from L2 since the last frame. The prefetch overlaps the end of the previous layer.
  prefetch_range_to_l2(arguments.weights, arguments.step_count * step_bytes);
  if (first_tile == 0 && threadIdx.x * CHUNK_CHANNELS < CHANNEL_TILES * CHANNEL_TILE_SIZE)
    prefetch_to_l2(arguments.bias + first_channel_tile * CHANNEL_TILE_SIZE + threadIdx.x * CHUNK_CHANNELS);
  layer.prefetch_reader_lists();
  wait_for_previous_kernel();

  const int count = layer.load_pixel_count();
  const u32 frame = layer.load_frame_number();
  u32 max_magnitude = 0;
  for (int tile = first_tile;; tile += tile_stride) {
    const int first_index = tile * TILE_PIXELS;
    PixelGather gather;
    TileOutput output;
    int gather_pixels[PixelGather::ROWS];
#pragma unroll
    for (int row = 0; row < PixelGather::ROWS; ++row)
      gather_pixels[row] = layer.load_pixel_index(first_index + gather.get_tile_row(row));
#pragma unroll
    for (int row = 0; row < TileOutput::ROWS; ++row)
      output.pixels[row] = layer.load_pixel_index(first_index + TileSums::get_tile_row(row));
    if (first_index >= count) break;

#pragma unroll
    for (int row = 0; row < PixelGather::ROWS; ++row) gather.set_pixel(arguments, row, gather_pixels[row]);
#pragma unroll
    for (int row = 0; row < TileOutput::ROWS; ++row)
      output.is_listed[row] = first_index + TileSums::get_tile_row(row) < count;
    output.first_channel = first_channel_tile * CHANNEL_TILE_SIZE;

    const bool weights_are_resident = tile != first_tile && arguments.step_count <= STAGES;
    const char* weights = reinterpret_cast<const char*>(arguments.weights) +
                          first_channel_tile * CHANNEL_TILE_BYTES + threadIdx.x * 16;
    int steps_to_fill = arguments.step_count;
    const auto fill_stage = [&](u32 stage) {
      if (steps_to_fill-- > 0) {
        if (!weights_are_resident) copy_weights(weights, stage);
        gather.copy_step(arguments, source, stage);
        weights += step_bytes;
      }
      commit_copies();
    };
    if (tile != first_tile) __syncthreads();  // the previous tile's stages have been read
    const u32 last_stage = stages + (STAGES - 1) * STAGE_BYTES;
#pragma unroll 1
    for (u32 stage = stages; stage != last_stage; stage += STAGE_BYTES) fill_stage(stage);

    TileSums sums;
    output.initialize_sums(arguments, sums);
    u32 stage = stages, free_stage = last_stage;
#pragma unroll 1
    for (int step = 0; step < arguments.step_count; ++step) {
      wait_for_copies<STAGES - 2>();
      sums.synchronize_stage();
      sums.accumulate_stage(stage, [&] { fill_stage(free_stage); });
      free_stage = stage;
      stage = stage == last_stage ? stages : stage + STAGE_BYTES;
    }
    // An earlier launch would concentrate the next layer's blocks on the few idle multiprocessors.
    if (first_index + tile_stride * TILE_PIXELS >= count) launch_dependent_kernels();
    output.store_results(layer, sums, frame, max_magnitude);
  }
  layer.frame->report_overflow(max_magnitude);
}
