// `BoxLifter.project_boxes` of lifting.py as one kernel, with the same names. lifting.py explains the model.
//
// A block of one warp owns one box. Its lanes partition the camera's other boxes, and then the range samples.
// Macro: QUERIES.
#include "common.cuh"

struct CameraView {
  float fx, fy, cx, cy, pitch, mount_height, max_range;
};

struct SizePrior {
  float length, width, height, relative_height_sigma;
};

struct ProjectedBox {
  float score, class_id, bearing, distance, range_sigma, lateral_sigma, length, width, height, yaw;
};

// The values of lifting.py's constants.
struct Parameters {
  float min_probability, duplicate_iou, cross_class_duplicate_iou, ego_body_min_width, ego_body_min_top;
  float min_range_m, max_range_m, range_sample_count, edge_sigma_ratio, ground_sigma_rad, border_pixels;
  float occlusion_prior_overlapped, occlusion_prior_default, height_outlier_weight, height_outlier_sigma;
  float log_width_sigma, width_outlier_weight, top_inset_m, outlier_likelihood, contact_inset_m,
      min_likelihood;
  float footprint_sigma_ratio, overhead_angle_rad;
};

struct LiftArguments {
  const float* probabilities;  // [camera, query, label]
  const float4* boxes;         // [camera, query]
  const CameraView* views;
  const bool* valid_mask;  // [camera, row, column], with a border of one pixel
  const long long* class_labels;
  const SizePrior* size_priors;
  ProjectedBox* projected;  // [camera, query]
  int label_count, class_count, rows, columns;
  Parameters parameters;
};

struct Box {
  float left, top, right, bottom, score;
  int class_id;
  bool keep;
};

struct BoxGeometry {
  float top, bottom, centre_x, width, height;
  bool truncated_top, truncated_bottom, truncated_side, occluded;
};

constexpr float HALF_PI = 1.57079633f;

__device__ inline float compute_square(float value) { return value * value; }
__device__ inline float apply_relu(float value) { return fmaxf(value, 0.f); }
__device__ inline float clamp_value(float value, float low, float high) {
  return fminf(fmaxf(value, low), high);
}
__device__ inline float evaluate_gaussian(float error, float variance) {
  return expf(compute_square(error) / (-2 * variance));
}

__device__ inline float reduce_warp_sum(float value) {
  for (int step = WARP_SIZE / 2; step; step /= 2) value += __shfl_xor_sync(ALL_LANES, value, step);
  return value;
}

__device__ inline float reduce_warp_max(float value) {
  for (int step = WARP_SIZE / 2; step; step /= 2)
    value = fmaxf(value, __shfl_xor_sync(ALL_LANES, value, step));
  return value;
}

__device__ inline Box read_box(const LiftArguments& arguments, int index) {
  const float4 raw = arguments.boxes[index];
  Box box = {(raw.x - raw.z / 2) * arguments.columns - 0.5f,
             (raw.y - raw.w / 2) * arguments.rows - 0.5f,
             (raw.x + raw.z / 2) * arguments.columns - 0.5f,
             (raw.y + raw.w / 2) * arguments.rows - 0.5f,
             0.f,
             0,
             false};
  for (int class_id = 0; class_id < arguments.class_count; ++class_id) {
    const float probability =
        arguments.probabilities[index * arguments.label_count + arguments.class_labels[class_id]];
    if (probability > box.score) box.score = probability, box.class_id = class_id;
  }
  const bool is_ego_body = raw.z >= arguments.parameters.ego_body_min_width &&
                           box.top >= arguments.parameters.ego_body_min_top * arguments.rows;
  box.keep = box.score >= arguments.parameters.min_probability && !is_ego_body;
  return box;
}

__device__ inline float compute_area(const Box& box) {
  return (box.right - box.left) * (box.bottom - box.top);
}

__device__ inline bool is_duplicate(const Parameters& parameters, const Box& box, const Box* boxes) {
  for (int query = 0; query < QUERIES; ++query) {
    const Box& other = boxes[query];
    if (!(box.score < other.score)) continue;
    const float intersection = apply_relu(fminf(box.right, other.right) - fmaxf(box.left, other.left)) *
                               apply_relu(fminf(box.bottom, other.bottom) - fmaxf(box.top, other.top));
    const float max_iou =
        box.class_id == other.class_id ? parameters.duplicate_iou : parameters.cross_class_duplicate_iou;
    if (intersection > max_iou * (compute_area(box) + compute_area(other) - intersection)) return true;
  }
  return false;
}

__device__ inline BoxGeometry compute_box_geometry(const LiftArguments& arguments, int camera, const Box& box,
                                                   const Box* boxes) {
  const CameraView view = arguments.views[camera];
  auto is_outside = [&](float x, float y) {
    const int column = clamp_value(rintf(x), -1, arguments.columns) + 1,
              row = clamp_value(rintf(y), -1, arguments.rows) + 1;
    return !arguments.valid_mask[(camera * (arguments.rows + 2) + row) * (arguments.columns + 2) + column];
  };
  const float x = (box.left + box.right) / 2, y = (box.top + box.bottom) / 2,
              border = arguments.parameters.border_pixels;
  bool occluded = false;
  for (int query = get_lane_index(); query < QUERIES; query += WARP_SIZE) {
    const Box& other = boxes[query];
    occluded |= other.keep && other.left < x && x < other.right && other.top < box.bottom &&
                box.bottom < other.bottom && !is_duplicate(arguments.parameters, other, boxes);
  }
  return {view.pitch + atanf((box.top - view.cy) / view.fy),
          view.pitch + atanf((box.bottom - view.cy) / view.fy),
          (x - view.cx) / view.fx,
          (box.right - box.left) / view.fx,
          (box.bottom - box.top) / view.fy,
          is_outside(x, box.top - border),
          is_outside(x, box.bottom + border),
          is_outside(box.left - border, y) || is_outside(box.right + border, y),
          bool(__any_sync(ALL_LANES, occluded))};
}

struct RangeModel {
  const Parameters& parameters;
  CameraView view;
  BoxGeometry geometry;
  SizePrior size;
  float extent;

  __device__ float compute_centre_offset() const {
    return fmaxf(extent / 2 - parameters.contact_inset_m, 0.05f);
  }

  __device__ float compute_axis_depth(float forward) const {
    return forward * cosf(view.pitch) + (view.mount_height - size.height / 2) * sinf(view.pitch);
  }

  __device__ float compute_height_likelihood(float observed_height, float angle_variance,
                                             float top_distance) const {
    float height_residual = observed_height / size.height - 1;
    if (geometry.truncated_top) height_residual = apply_relu(height_residual);
    const float prior_variance = compute_square(size.relative_height_sigma) +
                                 angle_variance * compute_square(top_distance / size.height);
    const float outlier_variance = (prior_variance + compute_square(parameters.height_outlier_sigma)) *
                                   (height_residual < 0 ? 1.f : 0.5f);
    return evaluate_gaussian(height_residual, prior_variance) +
           parameters.height_outlier_weight * sqrtf(prior_variance / outlier_variance) *
               evaluate_gaussian(height_residual, outlier_variance);
  }

  __device__ float compute_likelihood(float near_range) const {
    const float angular_height = geometry.bottom - geometry.top,
                forward = near_range + compute_centre_offset();
    const float top_distance =
        geometry.top > 0 ? forward + apply_relu(extent / 2 - parameters.top_inset_m) : near_range;
    const float top_offset = top_distance * tanf(geometry.top);
    const float edge_variance = compute_square(parameters.edge_sigma_ratio * angular_height);
    const float angle_variance = edge_variance + compute_square(parameters.ground_sigma_rad);

    const float contact_angle = atan2f(view.mount_height, near_range);
    const float spacing = sinf(contact_angle) * cosf(contact_angle) *
                          logf(parameters.max_range_m / parameters.min_range_m) /
                          parameters.range_sample_count / 2;
    const float contact_residual =
        (contact_angle - geometry.bottom) / sqrtf(angle_variance + compute_square(spacing));
    const float visible_likelihood =
        evaluate_gaussian(contact_residual, 1) *
        compute_height_likelihood(near_range * tanf(geometry.bottom) - top_offset, 2 * edge_variance,
                                  top_distance);
    const float occluded_likelihood =
        compute_height_likelihood(view.mount_height - top_offset, angle_variance, top_distance) /
        (1 + expf(-2 * contact_residual));
    const float occlusion_prior =
        (geometry.occluded ? parameters.occlusion_prior_overlapped : parameters.occlusion_prior_default) *
        expf(-apply_relu(contact_angle - geometry.bottom) / angular_height);
    const float edge_likelihood = geometry.truncated_bottom
                                      ? occluded_likelihood
                                      : visible_likelihood + occlusion_prior * occluded_likelihood;

    float log_width_ratio =
        logf(geometry.width * fmaxf(compute_axis_depth(forward), 0.05f) / sqrtf(size.length * size.width));
    if (geometry.truncated_side) log_width_ratio = apply_relu(log_width_ratio);
    return edge_likelihood *
           (evaluate_gaussian(log_width_ratio, compute_square(parameters.log_width_sigma +
                                                              logf(size.length / size.width) / 2)) +
            parameters.width_outlier_weight);
  }
};

__device__ inline ProjectedBox project_box(const Parameters& parameters, CameraView view,
                                           BoxGeometry geometry, SizePrior size, const Box& box) {
  const float side_fraction = clamp_value(
      (geometry.width / geometry.height * size.height - size.width) / (size.length - size.width + 1e-3f), 0,
      1);
  const RangeModel model = {parameters, view, geometry, size,
                            size.length + side_fraction * (size.width - size.length)};

  float max_likelihood = 0, total = 0, first_moment = 0, second_moment = 0;
  for (int sample = get_lane_index(); sample < parameters.range_sample_count; sample += WARP_SIZE) {
    const float near_range =
        parameters.min_range_m * expf(logf(parameters.max_range_m / parameters.min_range_m) * sample /
                                      (parameters.range_sample_count - 1));
    const float likelihood = model.compute_likelihood(near_range);
    max_likelihood = fmaxf(max_likelihood, likelihood), total += likelihood;
    first_moment += likelihood * near_range, second_moment += likelihood * compute_square(near_range);
  }
  max_likelihood = reduce_warp_max(max_likelihood), total = reduce_warp_sum(total);
  const float near_range = reduce_warp_sum(first_moment) / total;
  float variance = apply_relu(reduce_warp_sum(second_moment) / total - compute_square(near_range));
  float forward = near_range + model.compute_centre_offset();
  float observed_height = clamp_value(view.mount_height - forward * tanf(geometry.top),
                                      size.height * fmaxf(1 - 6 * size.relative_height_sigma, 0.4f),
                                      size.height * (1 + 3 * size.relative_height_sigma));

  const float centre_angle = (geometry.top + geometry.bottom) / 2;
  const bool is_overhead = centre_angle > parameters.overhead_angle_rad;
  if (is_overhead) {
    forward = fmaxf(view.mount_height - size.height / 2, view.mount_height / 4) / tanf(centre_angle);
    variance = compute_square(forward * size.relative_height_sigma) + compute_square(size.height / 10);
    max_likelihood = 1;
  }
  if (is_overhead || geometry.truncated_top) observed_height = size.height;

  const float left = -geometry.centre_x * model.compute_axis_depth(forward);
  const float distance = hypotf(forward, left), bearing = atan2f(left, forward);
  const float footprint_variance = compute_square(parameters.footprint_sigma_ratio * size.length);
  const float range_sigma =
      sqrtf(variance * compute_square(is_overhead ? 1.f : distance / forward) + footprint_variance);
  const float lateral_sigma = sqrtf(footprint_variance * (geometry.truncated_side ? 4 : 1) +
                                    compute_square(distance * parameters.ground_sigma_rad));
  const float score = powf(box.score, 2 - max_likelihood / (max_likelihood + parameters.outlier_likelihood));
  const bool keep = max_likelihood > parameters.min_likelihood && distance < view.max_range;
  return {keep ? score : 0.f,
          float(box.class_id),
          bearing,
          distance,
          range_sigma,
          lateral_sigma,
          size.length,
          size.width,
          observed_height,
          bearing + (side_fraction > 0.5f) * HALF_PI};
}

extern "C" __global__ void lift_boxes(const LiftArguments arguments) {
  __shared__ Box boxes[QUERIES];
  const int camera = blockIdx.x / QUERIES;
  const Box box = read_box(arguments, blockIdx.x);
  ProjectedBox projected = {};
  if (box.keep) {
    for (int query = get_lane_index(); query < QUERIES; query += WARP_SIZE) {
      boxes[query] = read_box(arguments, camera * QUERIES + query);
    }
    __syncwarp();
    if (!is_duplicate(arguments.parameters, box, boxes)) {
      projected = project_box(arguments.parameters, arguments.views[camera],
                              compute_box_geometry(arguments, camera, box, boxes),
                              arguments.size_priors[box.class_id], box);
    }
  }
  if (get_lane_index() == 0) arguments.projected[blockIdx.x] = projected;
}
