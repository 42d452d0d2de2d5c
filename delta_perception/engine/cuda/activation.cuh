// A layer's activation function, selected by the macro ACTIVATION. The enum values match `activations.py`.
#pragma once
#include "instructions.cuh"

enum ActivationType {
  CLAMP,
  LEAKY_RELU,
  SILU,
  SIGMOID,
  HARDSWISH,
  HARDSIGMOID,
  GELU,
  GELU_TANH,
  TANH,
  SOFTPLUS
};

__device__ inline float clamp_value(float x, float min_value, float max_value) {
  return min_propagate_nan(max_propagate_nan(x, min_value), max_value);
}
__device__ inline float compute_sigmoid(float x) { return __fdividef(1.0f, 1.0f + __expf(-x)); }
__device__ inline float compute_hardsigmoid(float x) {
  return clamp_value(x * (1.0f / 6) + 0.5f, 0.0f, 1.0f);
}

struct Activation {
  float min_value, max_value, negative_slope;

  __device__ float operator()(float x) const {
    constexpr float INVERSE_SQRT_2 = 0.70710678f, SQRT_8_OVER_PI = 1.59576912f, GELU_CUBIC = 0.044715f;
    switch (ACTIVATION) {
      case CLAMP: return clamp_value(x, min_value, max_value);
      case LEAKY_RELU: return x < 0 ? x * negative_slope : x;
      case SILU: return x * compute_sigmoid(x);
      case SIGMOID: return compute_sigmoid(x);
      case HARDSWISH: return x * compute_hardsigmoid(x);
      case HARDSIGMOID: return compute_hardsigmoid(x);
      case GELU: return 0.5f * x * (1.0f + erff(x * INVERSE_SQRT_2));
      case GELU_TANH: return x * compute_sigmoid(SQRT_8_OVER_PI * x * (1.0f + GELU_CUBIC * x * x));
      case TANH: return tanhf(x);
      default: return max_propagate_nan(x, 0.0f) + __logf(1.0f + __expf(-fabsf(x)));
    }
  }
};
