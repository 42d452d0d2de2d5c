// The default model's decoder before and after the pooling. It mirrors observations.py, association.py,
// objects.py and footprints.py, which document the algorithm. Positions are relative to the grid's corner.
#include "common.cuh"

struct PolarCamera {
  float x, y, heading;
  int columns;  // of its polar grid
};

struct Observation {
  float x, y, cos, sin, distance, range_sigma, lateral_sigma, length, width, height, yaw, score;
  int camera, class_id;
  int owner;           // the candidate that claimed it, or -1
  int best_candidate;  // the best candidate that it supports, or -1
};

struct Candidate {
  float x, y, total;
  int class_id;
  int rank;  // breaks ties independently of the order in which threads found the candidates
  int is_open;
};

struct Object {
  float class_id, x, y, length, width, height, yaw, score;
};

// The values of the Python modules' constants, and of the settings.
struct Parameters {
  float mahalanobis_gate, support_decay_scale, candidate_spacing_m, min_peak_score, confidence_exponent,
      miss_weight, occluded_weight, max_miss_penalty;
  float blur_sigma_m, min_score, cell_size, corner_in_spacings_x, corner_in_spacings_y;
};

struct Arguments {
  // The layers, in pinned memory, each `[camera, slot, ...]`.
  const int* pixels;
  const float *depth, *context;
  const int* counts;  // observations per camera; -1 for an inactive camera
  const PolarCamera* polar_cameras;
  const bool* visible_mask;  // [camera, cell]
  float *dense_depth, *dense_context;
  const float* scores;        // [class, cell]
  Observation* observations;  // sorted by camera
  Candidate* candidates;
  int* peak_count;
  Object *objects, *host_objects;  // at the index of each object's first observation; score 0 elsewhere
  u8* detection_grid;
  int* footprints;
  int camera_count, slot_count, class_count, bins, polar_rows, polar_columns, rows, columns, max_peaks;
  Parameters parameters;
};

constexpr int OBJECT_CHANNELS = 8;
constexpr float PI = 3.14159265f;

__device__ inline float compute_square(float value) { return value * value; }

__device__ inline int count_observations_before(const Arguments& a, int camera) {
  int count = 0;
  for (int earlier = 0; earlier < camera; ++earlier) count += max(a.counts[earlier], 0);
  return count;
}

// Scatters the sparse layers into dense tensors. A block owns a subset of one camera's observations.
extern "C" __global__ void scatter_layers(const Arguments a) {
  const int camera = blockIdx.x % a.camera_count, first = count_observations_before(a, camera);
  const int polar_pixel_count = a.polar_rows * a.polar_columns;
  const PolarCamera polar_camera = a.polar_cameras[camera];
  for (int slot = blockIdx.x / a.camera_count; slot < a.counts[camera]; slot += gridDim.x / a.camera_count) {
    const size_t sparse_index = size_t(camera) * a.slot_count + slot;
    const int pixel = a.pixels[sparse_index] / polar_camera.columns * a.polar_columns +
                      a.pixels[sparse_index] % polar_camera.columns;
    for (int bin = threadIdx.x; bin < a.bins; bin += blockDim.x) {
      a.dense_depth[(size_t(camera) * a.bins + bin) * polar_pixel_count + pixel] =
          a.depth[sparse_index * a.bins + bin];
    }
    // Read in parallel, because each read of pinned memory is a round trip to the host.
    __shared__ float context[MAX_CLASSES + OBJECT_CHANNELS];
    const int channels = a.class_count + OBJECT_CHANNELS;
    for (int channel = threadIdx.x; channel < channels; channel += blockDim.x)
      context[channel] = a.context[sparse_index * channels + channel];
    __syncthreads();
    if (threadIdx.x == 0) {
      int class_id = 0;
      for (int other = 1; other < a.class_count; ++other)
        class_id = context[other] > context[class_id] ? other : class_id;
      const float* geometry = context + a.class_count;
      const float cos = cosf(polar_camera.heading + geometry[0]),
                  sin = sinf(polar_camera.heading + geometry[0]);
      a.observations[first + slot] = {polar_camera.x + cos * geometry[1],
                                      polar_camera.y + sin * geometry[1],
                                      cos,
                                      sin,
                                      geometry[1],
                                      geometry[2],
                                      geometry[3],
                                      geometry[4],
                                      geometry[5],
                                      geometry[6],
                                      polar_camera.heading + geometry[7],
                                      context[class_id],
                                      camera,
                                      class_id,
                                      -1,
                                      -1};
      a.dense_context[(size_t(camera) * polar_pixel_count + pixel) * a.class_count + class_id] =
          powf(context[class_id], a.parameters.confidence_exponent) *
          hypotf(geometry[2], a.parameters.blur_sigma_m) / a.parameters.blur_sigma_m;
    }
    __syncthreads();
  }
}

// A thread owns one class's score in one cell.
extern "C" __global__ void find_peaks(const Arguments a) {
  const int cell_count = a.rows * a.columns, index = blockIdx.x * blockDim.x + threadIdx.x;
  if (index >= a.class_count * cell_count) return;
  const float score = a.scores[index];
  a.detection_grid[index] = u8(fminf(fmaxf(rintf(100 * score), 0.f), 100.f));
  if (!(score >= a.parameters.min_peak_score)) return;
  const int row = index % cell_count / a.columns, column = index % a.columns;
  for (int dy = -(row > 0); dy <= (row + 1 < a.rows); ++dy) {
    for (int dx = -(column > 0); dx <= (column + 1 < a.columns); ++dx) {
      if (a.scores[index + dy * a.columns + dx] > score) return;
    }
  }
  const int slot = atomicAdd(a.peak_count, 1);
  const float cell_size = a.parameters.cell_size;
  if (slot < a.max_peaks)
    a.candidates[slot] = {
        (column + 0.5f) * cell_size, (row + 0.5f) * cell_size, 0, index / cell_count, index, 1};
}

__device__ inline float2 compute_offset(const Observation& observation, float x, float y) {
  return {(x - observation.x) * observation.cos + (y - observation.y) * observation.sin,
          (y - observation.y) * observation.cos - (x - observation.x) * observation.sin};
}

// Returns 0 for an observation that is claimed, of another class or outside the gate.
__device__ inline float compute_support(const Parameters& p, const Candidate& candidate,
                                        const Observation& observation) {
  if (observation.owner >= 0 || observation.class_id != candidate.class_id) return 0;
  const float2 offset = compute_offset(observation, candidate.x, candidate.y);
  const float squared_distance = compute_square(__fdividef(offset.x, observation.range_sigma)) +
                                 compute_square(__fdividef(offset.y, observation.lateral_sigma));
  return squared_distance < p.mahalanobis_gate
             ? observation.score * expf(-squared_distance / p.support_decay_scale)
             : 0;
}

// Calls `visit(index, support)` for the candidate's best observation from each camera.
template <class Visit>
__device__ inline void visit_best_observations(const Arguments& a, const Candidate& candidate, int count,
                                               Visit visit) {
  int best = -1;
  float max_support = 0;
  for (int index = 0; index < count; ++index) {
    const float value = compute_support(a.parameters, candidate, a.observations[index]);
    if (value == 0) continue;
    if (best >= 0 && a.observations[best].camera != a.observations[index].camera)
      visit(best, max_support), max_support = 0;
    if (value >= max_support) best = index, max_support = value;
  }
  if (best >= 0) visit(best, max_support);
}

__device__ inline bool is_better(const Candidate& candidate, const Candidate& other) {
  return candidate.total > other.total || (candidate.total == other.total && candidate.rank < other.rank);
}

__device__ inline bool is_same_bin(const Parameters& p, const Candidate& candidate, const Candidate& other) {
  auto compute_bin = [&](float metres, float corner) {
    return floorf(__fdividef(metres, p.candidate_spacing_m) + corner);
  };
  return candidate.class_id == other.class_id &&
         compute_bin(candidate.x, p.corner_in_spacings_x) == compute_bin(other.x, p.corner_in_spacings_x) &&
         compute_bin(candidate.y, p.corner_in_spacings_y) == compute_bin(other.y, p.corner_in_spacings_y);
}

// Support never increases. So a candidate that outranks all candidates with which it shares an observation
// would claim before them in the greedy order, and all such candidates can claim in the same round.
// Returns false if no candidate is open.
__device__ inline bool run_claim_round(const Arguments& a, int count, int candidate_count) {
  bool has_open = false;
  for (int index = threadIdx.x; index < candidate_count; index += blockDim.x) {
    Candidate candidate = a.candidates[index];
    if (!candidate.is_open) continue;
    candidate.total = 0;
    visit_best_observations(a, candidate, count, [&](int, float value) { candidate.total += value; });
    candidate.is_open = candidate.total > 0;
    has_open |= candidate.is_open;
    a.candidates[index] = candidate;
  }
  if (!__syncthreads_count(has_open)) return false;

  for (int index = threadIdx.x; index < count; index += blockDim.x) {
    const Observation observation = a.observations[index];
    int best = -1;
    for (int other = 0; other < candidate_count && observation.owner < 0; ++other) {
      const Candidate& candidate = a.candidates[other];
      if (candidate.is_open && compute_support(a.parameters, candidate, observation) > 0 &&
          (best < 0 || is_better(candidate, a.candidates[best])))
        best = other;
    }
    a.observations[index].best_candidate = best;
  }
  __syncthreads();

  // Winners are first marked -1, so that all candidates are compared on the same unclaimed observations.
  for (int index = threadIdx.x; index < candidate_count; index += blockDim.x) {
    const Candidate candidate = a.candidates[index];
    bool is_winner = candidate.is_open;
    for (int other = 0; other < count && is_winner; ++other) {
      const int best_candidate = a.observations[other].best_candidate;
      is_winner = best_candidate < 0 || best_candidate == index ||
                  compute_support(a.parameters, candidate, a.observations[other]) == 0 ||
                  !is_better(a.candidates[best_candidate], candidate);
    }
    if (is_winner) a.candidates[index].is_open = -1;
  }
  __syncthreads();

  for (int index = threadIdx.x; index < candidate_count; index += blockDim.x) {
    const Candidate candidate = a.candidates[index];
    if (candidate.is_open >= 0) continue;
    visit_best_observations(a, candidate, count,
                            [&](int claimed, float) { a.observations[claimed].owner = index; });
    a.candidates[index].is_open = 0;
  }
  __syncthreads();
  return true;
}

__device__ inline float compute_miss_penalty(const Arguments& a, const Object& object, u64 observer_mask,
                                             int count) {
  const Parameters& p = a.parameters;
  const float column = floorf(object.x / p.cell_size), row = floorf(object.y / p.cell_size);
  if (!(column >= 0 && column < a.columns && row >= 0 && row < a.rows)) return 0;
  u64 occluded_mask = 0;
  for (int index = 0; index < count; ++index) {
    const Observation& observation = a.observations[index];
    const float2 offset = compute_offset(observation, object.x, object.y);
    const float occlusion_half_width =
        observation.width / 2 * (1 + __fdividef(offset.x, fmaxf(observation.distance, 0.1f)));
    occluded_mask |= u64(offset.x > 0 && fabsf(offset.y) < occlusion_half_width) << observation.camera;
  }
  float penalty = 0;
  for (int camera = 0; camera < a.camera_count; ++camera) {
    const bool is_visible = a.visible_mask[(size_t(camera) * a.rows + int(row)) * a.columns + int(column)];
    if (!is_visible || a.counts[camera] < 0 || observer_mask >> camera & 1) continue;
    penalty += occluded_mask >> camera & 1 ? p.occluded_weight : p.miss_weight;
  }
  return fminf(penalty, p.max_miss_penalty);
}

// Returns the object whose first observation is `first`, if any. An unclaimed observation is its own object.
__device__ inline Object fuse_object(const Arguments& a, int first, int count) {
  const Observation origin = a.observations[first];
  Object object = {float(origin.class_id)};
  float xx = 0, xy = 0, yy = 0, information_x = 0, information_y = 0, weight = 0, best_yaw_weight = 0,
        miss_probability = 1, support = 0;
  u64 observer_mask = 0;
  for (int index = 0; index < count; ++index) {
    const Observation& observation = a.observations[index];
    if (origin.owner < 0 ? index != first : observation.owner != origin.owner) continue;
    if (index < first) return {};
    const float radial = observation.score / compute_square(observation.range_sigma),
                lateral = observation.score / compute_square(observation.lateral_sigma);
    const float2 offset = compute_offset(observation, origin.x, origin.y);
    xx += radial * compute_square(observation.cos) + lateral * compute_square(observation.sin),
        yy += radial * compute_square(observation.sin) + lateral * compute_square(observation.cos);
    xy += (radial - lateral) * observation.cos * observation.sin;
    information_x -= radial * offset.x * observation.cos - lateral * offset.y * observation.sin;
    information_y -= radial * offset.x * observation.sin + lateral * offset.y * observation.cos;
    object.length += observation.score * observation.length,
        object.width += observation.score * observation.width,
        object.height += observation.score * observation.height;
    if (observation.score / observation.range_sigma > best_yaw_weight)
      best_yaw_weight = observation.score / observation.range_sigma, object.yaw = observation.yaw;
    const float confidence = powf(observation.score, a.parameters.confidence_exponent);
    weight += observation.score, miss_probability *= 1 - confidence, support += confidence,
        observer_mask |= u64(1) << observation.camera;
  }
  const float determinant = fmaxf(xx * yy - xy * xy, 1e-30f);
  object.x = origin.x + (yy * information_x - xy * information_y) / determinant;
  object.y = origin.y + (xx * information_y - xy * information_x) / determinant;
  object.length /= weight, object.width /= weight, object.height /= weight;
  object.yaw -= PI * floorf(object.yaw / PI + 0.5f);
  object.score =
      (1 - miss_probability) * support / (support + compute_miss_penalty(a, object, observer_mask, count));
  return object.score >= a.parameters.min_score ? object : Object{};
}

// One block. Its threads alternate between striding over the candidates and over the observations.
extern "C" __global__ void __launch_bounds__(ASSOCIATION_THREADS) associate_observations(const Arguments a) {
  const int count = count_observations_before(a, a.camera_count), peaks = min(*a.peak_count, a.max_peaks);
  const int candidate_count = peaks + count;
  for (int index = threadIdx.x; index < count; index += blockDim.x) {
    const Observation& observation = a.observations[index];
    a.candidates[peaks + index] = {
        observation.x, observation.y, 0, observation.class_id, a.class_count * a.rows * a.columns + index, 1};
  }
  __syncthreads();
  for (int index = threadIdx.x; index < candidate_count; index += blockDim.x) {
    const Candidate candidate = a.candidates[index];
    bool is_first = true;
    for (int other = 0; other < candidate_count; ++other) {
      is_first &= !(a.candidates[other].rank < candidate.rank &&
                    is_same_bin(a.parameters, candidate, a.candidates[other]));
    }
    a.candidates[index].is_open = is_first;
  }
  __syncthreads();
  while (run_claim_round(a, count, candidate_count)) {
  }
  for (int index = threadIdx.x; index < count; index += blockDim.x) {
    const Object object = fuse_object(a, index, count);
    a.objects[index] = object, a.host_objects[index] = object;
  }
}

// A block owns a subset of the objects, and its threads the cells of each object's bounding box.
extern "C" __global__ void draw_footprints(const Arguments a) {
  const int count = count_observations_before(a, a.camera_count);
  const float cell_size = a.parameters.cell_size;
  for (int index = blockIdx.x; index < count; index += gridDim.x) {
    const Object box = a.objects[index];
    if (!(box.score > 0)) continue;
    const float x = box.x / cell_size - 0.5f, y = box.y / cell_size - 0.5f, cos = cosf(box.yaw),
                sin = sinf(box.yaw);
    const float half_length = box.length / cell_size / 2, half_width = box.width / cell_size / 2;
    const float extent_x = half_length * fabsf(cos) + half_width * fabsf(sin) + 0.5f;
    const float extent_y = half_length * fabsf(sin) + half_width * fabsf(cos) + 0.5f;
    const float margin = (fabsf(cos) + fabsf(sin)) / 2;
    auto clamp_index = [](float coordinate, int end) { return int(fminf(fmaxf(coordinate, 0.f), end)); };
    const int left = clamp_index(floorf(x - extent_x) + 1, a.columns),
              bottom = clamp_index(floorf(y - extent_y) + 1, a.rows);
    const int width = clamp_index(ceilf(x + extent_x), a.columns) - left,
              height = clamp_index(ceilf(y + extent_y), a.rows) - bottom;
    for (int cell = threadIdx.x; cell < width * height; cell += blockDim.x) {
      const int column = left + cell % width, row = bottom + cell / width;
      const float dx = column - x, dy = row - y;
      if (fabsf(dx * cos + dy * sin) < half_length + margin &&
          fabsf(dy * cos - dx * sin) < half_width + margin) {
        atomicMax(a.footprints + row * a.columns + column, max(int(rintf(100 * box.score)), 1));
      }
    }
  }
}
