// Colour conversion, undistortion, roll correction, resizing and gain, from an image in its source encoding.
//
// A thread owns one output pixel. `source_map` gives its coordinates in the image, and the thread averages
// the image's pixels around them with a triangle filter, converting each to RGB as it reads it.
// Macros: FILL_VALUE, and the EncodingFamily values PLAIN, BAYER, PACKED_YUV and PLANAR_YUV.
#include "common.cuh"

struct ResampleImageArguments {
  const u8* image;           // with no padding
  const float2* source_map;  // x and y in the image; NaN where the output pixel is invalid
  u8* output;                // RGB
  int output_pixel_count, width, height, family, channel_count;
  int channel_offsets[3];  // as in ImageEncoding
  int value_bytes, high_byte_offset;
  float radius, gain;
};

struct Colour {
  float red, green, blue;
};

__device__ inline float clamp_intensity(float intensity) { return fminf(fmaxf(intensity, 0.f), 255.f); }

// Returns a value from 0 to 255, for any bit depth.
template <int BYTES>
__device__ inline float load_intensity(const ResampleImageArguments& a, int index) {
  if (BYTES == 1) return __ldg(a.image + index);
  const u8* bytes = a.image + 2 * index;
  return (__ldg(bytes + a.high_byte_offset) * 256 + __ldg(bytes + 1 - a.high_byte_offset)) * (1.f / 257);
}

// BT.601 with limited range.
__device__ inline Colour convert_yuv_to_rgb(float y, float u, float v) {
  y = 1.164f * fmaxf(y - 16, 0.f), u -= 128, v -= 128;
  return {clamp_intensity(y + 1.596f * v), clamp_intensity(y - 0.813f * v - 0.391f * u),
          clamp_intensity(y + 2.018f * u)};
}

// Each missing colour is the mean of its nearest sites. Border pixels replicate their inner neighbours.
template <int BYTES>
__device__ inline Colour demosaic_pixel(const ResampleImageArguments& a, int x, int y) {
  x = min(max(x, 1), a.width - 2), y = min(max(y, 1), a.height - 2);
  auto load_value = [&](int dx, int dy) { return load_intensity<BYTES>(a, (y + dy) * a.width + x + dx); };
  const float centre = load_value(0, 0), horizontal = (load_value(-1, 0) + load_value(1, 0)) / 2,
              vertical = (load_value(0, -1) + load_value(0, 1)) / 2;
  const int site = (y % 2 * 2 + x % 2) ^ a.channel_offsets[0];
  if (site == 1) return {horizontal, centre, vertical};
  if (site == 2) return {vertical, centre, horizontal};
  const float green = (horizontal + vertical) / 2,
              diagonal = (load_value(-1, -1) + load_value(1, -1) + load_value(-1, 1) + load_value(1, 1)) / 4;
  return site == 0 ? Colour{centre, green, diagonal} : Colour{diagonal, green, centre};
}

template <int FAMILY, int BYTES>
__device__ inline Colour load_colour(const ResampleImageArguments& a, int x, int y) {
  auto load_value = [&](int index) { return load_intensity<BYTES>(a, index); };
  const int pixel = y * a.width + x;
  if (FAMILY == BAYER) return demosaic_pixel<BYTES>(a, x, y);
  if (FAMILY == PACKED_YUV) {
    const int pair = pixel / 2 * 4;
    return convert_yuv_to_rgb(load_value(2 * pixel + a.channel_offsets[0]),
                              load_value(pair + a.channel_offsets[1]),
                              load_value(pair + a.channel_offsets[2]));
  }
  if (FAMILY == PLANAR_YUV) {
    const int pair = (a.height + y / 2) * a.width + x / 2 * 2;
    return convert_yuv_to_rgb(load_value(pixel), load_value(pair + a.channel_offsets[1]),
                              load_value(pair + a.channel_offsets[2]));
  }
  const int first = pixel * a.channel_count;
  return {load_value(first + a.channel_offsets[0]), load_value(first + a.channel_offsets[1]),
          load_value(first + a.channel_offsets[2])};
}

template <int FAMILY, int BYTES>
__device__ inline Colour filter_pixels(const ResampleImageArguments& a, float2 centre) {
  const int left = max(__float2int_rd(centre.x - a.radius) + 1, 0);
  const int right = min(__float2int_ru(centre.x + a.radius), a.width);
  const int top = max(__float2int_rd(centre.y - a.radius) + 1, 0);
  const int bottom = min(__float2int_ru(centre.y + a.radius), a.height);
  Colour sum = {0, 0, 0};
  float weight_sum = 0;
  for (int y = top; y < bottom; ++y) {
    for (int x = left; x < right; ++x) {
      const float weight = (a.radius - fabsf(x - centre.x)) * (a.radius - fabsf(y - centre.y));
      const Colour colour = load_colour<FAMILY, BYTES>(a, x, y);
      sum = {sum.red + weight * colour.red, sum.green + weight * colour.green,
             sum.blue + weight * colour.blue};
      weight_sum += weight;
    }
  }
  const float scale = a.gain / weight_sum;
  return {sum.red * scale, sum.green * scale, sum.blue * scale};
}

__device__ inline Colour resample_pixel(const ResampleImageArguments& a, float2 centre) {
  const bool is_16_bit = a.value_bytes == 2;
  if (centre.x != centre.x) return {FILL_VALUE, FILL_VALUE, FILL_VALUE};
  if (a.family == PLAIN)
    return is_16_bit ? filter_pixels<PLAIN, 2>(a, centre) : filter_pixels<PLAIN, 1>(a, centre);
  if (a.family == BAYER)
    return is_16_bit ? filter_pixels<BAYER, 2>(a, centre) : filter_pixels<BAYER, 1>(a, centre);
  return a.family == PACKED_YUV ? filter_pixels<PACKED_YUV, 1>(a, centre)
                                : filter_pixels<PLANAR_YUV, 1>(a, centre);
}

extern "C" __global__ void resample_image(const ResampleImageArguments a) {
  const int pixel = blockIdx.x * blockDim.x + threadIdx.x;
  if (pixel >= a.output_pixel_count) return;
  const Colour colour = resample_pixel(a, a.source_map[pixel]);
  u8* out = a.output + 3 * pixel;
  out[0] = u8(clamp_intensity(colour.red) + 0.5f);
  out[1] = u8(clamp_intensity(colour.green) + 0.5f);
  out[2] = u8(clamp_intensity(colour.blue) + 0.5f);
}
