// The baseline, after the description of BEVPoolv2 (Huang and Huang, 2022): one thread for each interval and
// channel iterates over the interval's points. The caller zeroes the output. HALF selects float16 elements.
#include "common.cuh"

#if HALF
using Element = half_bits;
__device__ inline float widen_element(Element value) { return to_float(value); }
__device__ inline Element narrow_element(float value) { return Element(pack_halves(value, 0)); }
#else
using Element = float;
__device__ inline float widen_element(Element value) { return value; }
__device__ inline Element narrow_element(float value) { return value; }
#endif

struct Arguments {
  const Element *depth, *feat;
  Element* out;
  const int *ranks_depth, *ranks_feat, *ranks_bev, *interval_starts, *interval_lengths;
  int interval_count, channels;
};

__device__ inline void pool_channel(const Element* __restrict__ depth, const Element* __restrict__ feat,
                                    const int* __restrict__ ranks_depth, const int* __restrict__ ranks_feat,
                                    Element* __restrict__ out, int start, int length, int channel,
                                    int channels) {
  float sum = 0;
  for (int i = 0; i < length; ++i) {
    const Element weight = depth[ranks_depth[start + i]];
    sum += widen_element(weight) * widen_element((feat + ranks_feat[start + i] * channels)[channel]);
  }
  out[channel] = narrow_element(sum);
}

extern "C" __global__ void pool_v2(const Arguments args) {
  const int thread = blockIdx.x * blockDim.x + threadIdx.x, interval = thread / args.channels;
  if (interval >= args.interval_count) return;
  const int start = args.interval_starts[interval], length = args.interval_lengths[interval];
  Element* const out = args.out + args.ranks_bev[start] * args.channels;
  pool_channel(args.depth, args.feat, args.ranks_depth, args.ranks_feat, out, start, length,
               thread % args.channels, args.channels);
}

// The same loop, in a form for which the compiler overlaps more of the loads.
extern "C" __global__ void pool_v2_tuned(const Arguments args) {
  const int thread = blockIdx.x * blockDim.x + threadIdx.x;
  const int interval = thread / args.channels, channel = thread % args.channels;
  if (interval >= args.interval_count) return;
  const int start = __ldg(args.interval_starts + interval), length = __ldg(args.interval_lengths + interval);
  float sum = 0;
  for (int i = 0; i < length; ++i) {
    const Element* depth = args.depth + __ldg(args.ranks_depth + start + i);
    const Element* feat = args.feat + __ldg(args.ranks_feat + start + i) * args.channels + channel;
    sum += widen_element(__ldg(depth)) * widen_element(__ldg(feat));
  }
  args.out[__ldg(args.ranks_bev + start) * args.channels + channel] = narrow_element(sum);
}
