// Helpers shared by all kernels. They use PTX because NVRTC does not include CUDA's headers.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using half_bits = u16;

constexpr int WARP_SIZE = 32;
constexpr u32 ALL_LANES = 0xffffffffu;

__device__ inline int get_lane_index() { return threadIdx.x % WARP_SIZE; }

__device__ inline float to_float(half_bits value) {
  float result;
  asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"(value));
  return result;
}

__device__ inline float2 unpack_halves(u32 pair) {
  return make_float2(to_float(half_bits(pair)), to_float(half_bits(pair >> 16)));
}

__device__ inline u32 pack_halves(float low, float high) {
  u32 pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

// For kernels launched with `overlap`. Before sm_90, stream order gives the same guarantee.
__device__ inline void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

__device__ inline void launch_dependent_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}
