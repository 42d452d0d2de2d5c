// A distilled head's scores and peaks, as `PeakFinder` in peaks.py defines them. A thread owns one cell.
// Macros: CLASSES, and CHANNELS of the head's output.
#include "common.cuh"

struct Arguments {
  const half_bits* output;   // [cell, pitch]
  const bool* visible_mask;  // [cell]
  u8* scores;                // [class, cell], in per cent
  int* peak_count;           // may exceed `capacity`
  float* peaks;              // [capacity, 2 + CHANNELS]: the score, the cell and its output
  int rows, columns, pitch, capacity;
  float min_score;

  __device__ float load_output(int cell, int channel) const {
    return to_float(output[u64(cell) * pitch + channel]);
  }

  __device__ float compute_score(int cell, int class_id) const {
    // fmaxf maps NaN to 0.
    return visible_mask[cell] ? fmaxf(1.0f / (1.0f + expf(-load_output(cell, class_id))), 0.0f) : 0.0f;
  }
};

extern "C" __global__ void find_peaks(const __grid_constant__ Arguments a) {
  const int cell = blockIdx.x * blockDim.x + threadIdx.x, cell_count = a.rows * a.columns;
  if (cell >= cell_count) return;
  float max_score = 0;
  for (int class_id = 0; class_id < CLASSES; ++class_id) {
    const float score = a.compute_score(cell, class_id);
    a.scores[u64(class_id) * cell_count + cell] = u8(rintf(100 * score));
    max_score = fmaxf(max_score, score);
  }
  if (max_score < a.min_score) return;

  const int row = cell / a.columns, column = cell % a.columns;
  bool is_peak = true;
  for (int y = max(row - 1, 0); y <= min(row + 1, a.rows - 1); ++y)
    for (int x = max(column - 1, 0); x <= min(column + 1, a.columns - 1); ++x)
      for (int class_id = 0; class_id < CLASSES; ++class_id)
        is_peak &= a.compute_score(y * a.columns + x, class_id) <= max_score;
  if (!is_peak) return;

  const int slot = atomicAdd(a.peak_count, 1);
  if (slot >= a.capacity) return;
  float* peak = a.peaks + slot * (2 + CHANNELS);
  peak[0] = max_score, peak[1] = cell;
  for (int channel = 0; channel < CHANNELS; ++channel) peak[2 + channel] = a.load_output(cell, channel);
}
