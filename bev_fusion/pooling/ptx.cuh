// Inline PTX for the instructions that pooling needs and CUDA C++ does not expose.
#pragma once
#include "common.cuh"

__device__ inline u32 pack_bfloats(float low, float high) {
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

// Converts two e4m3 values to two float16 values, exactly.
__device__ inline u32 convert_float8_pair(u16 pair) {
#if __CUDA_ARCH__ >= 890
  u32 halves;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(pair));
  return halves;
#else
  // Shifted into float16's bit fields, the value is 256 times too small. An all-ones magnitude is e4m3's NaN.
  const u32 bytes = __byte_perm(pair, 0, 0x4140), magnitudes = bytes & 0x007f007f;
  const u32 nans = ((magnitudes + 0x00010001) & 0x00800080) * 0xfc;
  const float2 unscaled = unpack_halves(magnitudes << 7 | (bytes & 0x00800080) << 8 | nans);
  return pack_halves(unscaled.x * 256, unscaled.y * 256);
#endif
}

// sums[16, 8] += a[16, K] * b[K, 8] across the warp, in PTX's fragment layouts.
#define DEFINE_MMA(name, shape, type)                                                                        \
  __device__ inline void name(float2& top, float2& bottom, u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) { \
    asm volatile("mma.sync.aligned." shape ".row.col.f32." type "." type                                     \
                 ".f32 "                                                                                     \
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                           \
                 : "+f"(top.x), "+f"(top.y), "+f"(bottom.x), "+f"(bottom.y)                                  \
                 : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));                                    \
  }
DEFINE_MMA(run_mma_f16, "m16n8k16", "f16")
DEFINE_MMA(run_mma_bf16, "m16n8k16", "bf16")
DEFINE_MMA(run_mma_tf32, "m16n8k8", "tf32")

// A predicated load that returns zero if `predicate` is false. Written in C++, the compiler would repeat the
// address computation inside the branch.
#define DEFINE_LOAD_IF(Value, type)                                                      \
  __device__ inline u32 load_bits_if(bool predicate, const Value* address) {             \
    u32 bits = 0;                                                                        \
    asm volatile("{.reg .pred p; setp.ne.u32 p, %2, 0; @p ld.global." type " %0, [%1];}" \
                 : "+r"(bits)                                                            \
                 : "l"(address), "r"(u32(predicate)));                                   \
    return bits;                                                                         \
  }
DEFINE_LOAD_IF(u8, "u8")
DEFINE_LOAD_IF(u16, "u16")
DEFINE_LOAD_IF(float, "b32")
