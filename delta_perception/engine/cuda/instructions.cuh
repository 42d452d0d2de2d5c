// Inline wrappers for the PTX instructions that the engine's kernels use.
#pragma once
#include "common.cuh"

// The shuffle proves to the compiler that the address is warp-uniform, so it stays in a uniform register.
__device__ inline u32 get_shared_address(const void* pointer) {
  return __shfl_sync(ALL_LANES, u32(__cvta_generic_to_shared(pointer)), 0);
}

__device__ inline void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// Prefetches the range cooperatively, using the first warp of each block. `start` is 16-byte aligned.
__device__ inline void prefetch_range_to_l2(const void* start, u32 bytes) {
#if __CUDA_ARCH__ >= 900
  constexpr u32 PREFETCH_BYTES = 4096;
  if (threadIdx.x > 0) return;
  for (u32 byte = blockIdx.x * PREFETCH_BYTES; byte + 16 <= bytes; byte += gridDim.x * PREFETCH_BYTES)
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(static_cast<const char*>(start) + byte),
                 "r"(min(PREFETCH_BYTES, bytes - byte) & ~15u));
#else
  constexpr u32 PREFETCH_BYTES = 64;
  if (threadIdx.x >= WARP_SIZE) return;
  for (u32 byte = (blockIdx.x * WARP_SIZE + threadIdx.x) * PREFETCH_BYTES; byte < bytes;
       byte += gridDim.x * WARP_SIZE * PREFETCH_BYTES)
    prefetch_to_l2(static_cast<const char*>(start) + byte);
#endif
}

// Atomic exchange that returns `value` if `predicate` is false. Branch-free, so several can be in flight.
__device__ inline u32 exchange_if(bool predicate, u32* address, u32 value) {
  u32 old_value = value;
  asm volatile("{.reg .pred p; setp.ne.b32 p, %3, 0; @p atom.global.exch.b32 %0, [%1], %2;}"
               : "+r"(old_value)
               : "l"(address), "r"(value), "r"(int(predicate)));
  return old_value;
}

__device__ inline int add_if(bool predicate, int* address, int value) {
  int old_value = 0;
  asm volatile("{.reg .pred p; setp.ne.b32 p, %3, 0; @p atom.global.add.s32 %0, [%1], %2;}"
               : "+r"(old_value)
               : "l"(address), "r"(value), "r"(int(predicate)));
  return old_value;
}

// The compiler does not reorder these two loads, so their latency overlaps the code that follows.
__device__ inline int load_ordered(const int* address) {
  int value;
  asm volatile("ld.global.ca.s32 %0, [%1];" : "=r"(value) : "l"(address) : "memory");
  return value;
}

__device__ inline uint4 load_ordered(const half_bits* address) {
  uint4 value;
  asm volatile("ld.global.cg.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(value.x), "=r"(value.y), "=r"(value.z), "=r"(value.w)
               : "l"(address)
               : "memory");
  return value;
}

// If `predicate` is false, writes zeros and does not read `global`.
template <int BYTES>
__device__ inline void copy_async(u32 shared, const void* global, bool predicate = true) {
  if constexpr (BYTES == 16) {
    asm volatile(
        "{.reg .pred skip; setp.eq.b32 skip, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, skip;}" ::"r"(
            shared),
        "l"(global), "r"(int(predicate))
        : "memory");
  } else {
    asm volatile(
        "{.reg .pred skip; setp.eq.b32 skip, %2, 0; cp.async.ca.shared.global [%0], [%1], 8, skip;}" ::"r"(
            shared),
        "l"(global), "r"(int(predicate))
        : "memory");
  }
}

__device__ inline void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int MAX_PENDING_GROUPS>
__device__ inline void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(MAX_PENDING_GROUPS) : "memory");
}

__device__ inline float max_propagate_nan(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

__device__ inline float min_propagate_nan(float a, float b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

// max(maximum, |a - b|) on fp16 pairs. Propagates NaN.
__device__ inline u32 update_max_difference(u32 maximum, u32 a, u32 b) {
  asm("{.reg .b32 d; sub.f16x2 d, %1, %2; abs.f16x2 d, d; max.NaN.f16x2 %0, %0, d;}"
      : "+r"(maximum)
      : "r"(a), "r"(b));
  return maximum;
}

// max(maximum, |a|) on fp16 pairs. Ignores NaN.
__device__ inline u32 update_max_magnitude(u32 maximum, u32 a) {
  asm("{.reg .b32 m; abs.f16x2 m, %1; max.f16x2 %0, %0, m;}" : "+r"(maximum) : "r"(a));
  return maximum;
}

__device__ inline uint4 load_four_matrices(u32 shared) {
  uint4 matrices;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(matrices.x), "=r"(matrices.y), "=r"(matrices.z), "=r"(matrices.w)
               : "r"(shared)
               : "memory");
  return matrices;
}

__device__ inline void multiply_16x8x16(float* sums, uint4 a, u32 b_low, u32 b_high) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, "
      "%1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b_low), "r"(b_high));
}

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
__device__ inline void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
__device__ inline void fence_warpgroup() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ inline void commit_warpgroup() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
__device__ inline void wait_for_warpgroup() { asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory"); }

// Keeps the compiler from moving a use of the register across the fences above.
__device__ inline void fence_register(float& value) { asm volatile("" : "+f"(value)::"memory"); }

// Describes rows of 128 bytes with 128-byte swizzling, in groups of eight at a stride of 1024 bytes.
// `address` is in units of 16 bytes.
__device__ inline u64 make_matrix_descriptor(u32 address) {
  return address | u64(1024 / 16) << 32 | 1ull << 62;
}

#define SUMS_8(i)                                                                            \
  "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3]), "+f"(sums[i + 4]), \
      "+f"(sums[i + 5]), "+f"(sums[i + 6]), "+f"(sums[i + 7])
#define SUMS_32(i) SUMS_8(i), SUMS_8(i + 8), SUMS_8(i + 16), SUMS_8(i + 24)
#define FIRST_32                                                                                            \
  "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%" \
  "28,%29,%30,%31"
#define NEXT_32                                                                                              \
  "%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47,%48,%49,%50,%51,%52,%53,%54,%55,%56,%57," \
  "%58,%59,%60,%61,%62,%63"

// Four warps add the product of the 64 x 16 and 16 x COLUMNS matrices in shared memory to `sums`.
template <int COLUMNS>
__device__ inline void multiply_warpgroup(float* sums, u32 a, u32 b) {
  if constexpr (COLUMNS == 64) {
    asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16 {" FIRST_32 "}, %32, %33, 1, 1, 1, 0, 0;"
                 : SUMS_32(0)
                 : "l"(make_matrix_descriptor(a)), "l"(make_matrix_descriptor(b)));
  } else {
    asm volatile("wgmma.mma_async.sync.aligned.m64n128k16.f32.f16.f16 {" FIRST_32 "," NEXT_32
                 "}, %64, %65, 1, 1, 1, 0, 0;"
                 : SUMS_32(0), SUMS_32(32)
                 : "l"(make_matrix_descriptor(a)), "l"(make_matrix_descriptor(b)));
  }
}
#endif
