// The plain version of every kernel: the definition that the vector versions are tested against.
#include <algorithm>
#include <cmath>
#include <cstring>

#include "kernels.h"

namespace gpt2run {

float widen(Half half) {
  const int exponent = (half >> 10) & 31, fraction = half & 1023;
  // A normal number's fields move into a float's, whose exponent's bias is 112 greater.
  const uint32_t bits = uint32_t(exponent + 112) << 23 | uint32_t(fraction) << 13;
  float size = fraction * 0x1p-24f;
  if (exponent) std::memcpy(&size, &bits, sizeof size);
  return half & 0x8000 ? -size : size;
}

namespace {

Half to_half(float x) {
  const float size = std::fmin(std::fabs(x), kLargestHalf);
  const int exponent = size < 0x1p-14f ? -14 : std::ilogb(size);
  // 1024..2048 steps for a normal number: the leading one carries into the exponent's field.
  const int steps = int(std::nearbyint(std::ldexp(size, 10 - exponent)));
  return Half((std::signbit(x) ? 0x8000 : 0) | (((exponent + 14) << 10) + steps));
}

void normalise(const float* x, int n, const float* gain, const float* shift, float epsilon,
               float* out) {
  double mean = 0, variance = 0;
  for (int i = 0; i < n; ++i) mean += double(x[i]) / n;
  for (int i = 0; i < n; ++i) variance += (x[i] - mean) * (x[i] - mean) / n;
  const double deviation = std::sqrt(variance + epsilon);
  for (int i = 0; i < padded(n); ++i) out[i] = (x[i] - mean) / deviation * gain[i] + shift[i];
}

void quantise(const float* x, int n, Block* out, int stride) {
  for (; n > 0; n -= kBlock, x += kBlock, out += stride) {
    float peak = 1e-30f;
    for (int i = 0; i < kBlock; ++i) {
      peak = std::max({peak, std::fabs(x[i]), std::fabs(x[i] + x[i ^ 1])});
    }
    out->scale = peak / 127;
    out->offset = 0;
    for (int i = 0; i < kBlock; ++i) {
      out->values[i] = int8_t(std::lrint(x[i] * (127 / peak)));
      out->offset -= kWeightZero * out->values[i];
    }
  }
}

void multiply(const uint8_t* strip, const Block* in, int blocks, int stride, int rows,
              float* sums) {
  std::fill_n(sums, rows * kBlock, 0.0f);
  for (int b = 0; b < blocks; ++b, strip += kBlockBytes) {
    for (int r = 0; r < rows; ++r) {
      const Block& block = in[b * stride + r];
      for (int o = 0; o < kBlock; ++o) {
        int32_t dot = 0;
        for (int i = 0; i < kBlock; ++i) {
          dot += block.values[i] * (strip[(i / 4 * kBlock + o) * 4 + i % 4] - kWeightZero);
        }
        sums[r * kBlock + o] = std::fma(float(dot), block.scale, sums[r * kBlock + o]);
      }
    }
  }
}

void finish(const float* sums, const float* scale, const float* bias, bool gelu,
            const float* residual, float* out) {
  for (int o = 0; o < kBlock; ++o) {
    double y = double(sums[o]) * scale[o] + bias[o];
    if (gelu) y *= 0.5 * (1 + std::tanh(std::sqrt(2 / M_PI) * (y + 0.044715 * y * y * y)));
    out[o] = y + (residual ? residual[o] : 0);
  }
}

void narrow(const float* x, int n, Half* out) { std::transform(x, x + n, out, to_half); }

void weigh(const float* a, int a_stride, int rows, const Half* m, int n, float* out,
           int out_stride) {
  for (int r = 0; r < rows; ++r) {
    for (int c = 0; c < kBlock; ++c) {
      float sum = 0;
      for (int i = 0; i < n; ++i) sum = std::fma(a[r * a_stride + i], widen(m[i * kBlock + c]), sum);
      out[r * out_stride + c] = sum;
    }
  }
}

float maximum(const float* x, int n, float* maxima) {
  for (int i = 0; maxima && i < n; i += kBlock) *maxima++ = *std::max_element(x + i, x + i + kBlock);
  return *std::max_element(x, x + n);
}

float mass(const float* x, int n, float floor) {
  double sum = 0;
  for (int i = 0; i < n; ++i) sum += x[i] >= floor ? x[i] : 0;
  return sum;
}

float exponentiate(float* x, int n, float top, float factor) {
  for (int i = 0; i < n; ++i) {
    const float exponent = (x[i] - top) * factor;
    x[i] = exponent >= kLowestExponent ? std::exp(exponent) : 0;
  }
  return mass(x, n, 0);
}

}  // namespace

const Kernels kReference = {normalise, quantise, multiply,     finish, narrow,
                            weigh,     maximum,  exponentiate, mass};

const Kernels* find_kernels(const char* name) {
  if (!std::strcmp(name, "reference")) return &kReference;
#if defined(__x86_64__)
  __builtin_cpu_init();
  // Every CPU with AVX2 and FMA also has F16C, which older compilers cannot ask about.
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool vnni = __builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512dq");
  if (!std::strcmp(name, "avx2") && avx2) return &kAvx2;
  if (!std::strcmp(name, "avx512-vnni") && avx2 && vnni) return &kAvx512Vnni;
#endif
  return nullptr;
}

}  // namespace gpt2run
