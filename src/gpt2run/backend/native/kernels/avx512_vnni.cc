// The kernels for AVX-512 with VNNI: Intel from Cascade Lake, AMD from Zen 4.
#include <immintrin.h>

#include "kernels.h"

namespace gpt2run {
namespace {

#include "x86.h"

using Vec = __m512;
using Ints = __m512i;
constexpr int kLanes = 16, kRegisters = 32;

inline Vec splat(float x) { return _mm512_set1_ps(x); }
inline Vec load(const float* p) { return _mm512_loadu_ps(p); }
inline void store(float* p, Vec x) { _mm512_storeu_ps(p, x); }
inline Vec fma(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }
inline Vec max(Vec a, Vec b) { return _mm512_max_ps(a, b); }
inline Vec min(Vec a, Vec b) { return _mm512_min_ps(a, b); }
inline Vec round(Vec x) { return _mm512_roundscale_ps(x, _MM_FROUND_NO_EXC); }
inline Vec swap_pairs(Vec x) { return _mm512_permute_ps(x, 0xB1); }
inline Vec power_of_two(Vec k) { return _mm512_scalef_ps(splat(1), k); }
inline Vec keep_where_at_least(Vec value, Vec x, Vec floor) {
  return _mm512_maskz_mov_ps(_mm512_cmp_ps_mask(x, floor, _CMP_GE_OQ), value);
}
inline float sum_lanes(Vec x) {
  return sum_lanes(_mm512_castps512_ps256(x) + _mm512_extractf32x8_ps(x, 1));
}
inline float max_lanes(Vec x) {
  return max_lanes(_mm256_max_ps(_mm512_castps512_ps256(x), _mm512_extractf32x8_ps(x, 1)));
}
inline Vec to_floats(Ints x) { return _mm512_cvtepi32_ps(x); }
inline Ints splat_word(const void* p) { return _mm512_set1_epi32(word_at(p)); }
inline Ints load_pairs(const int8_t* p) {
  return _mm512_cvtepi8_epi16(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(p)));
}
inline void store_shorts(int16_t* p, Vec x) {
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(p), _mm512_cvtsepi32_epi16(_mm512_cvtps_epi32(x)));
}
inline void store_bytes(int8_t* p, Vec whole) {
  _mm_storeu_si128(reinterpret_cast<__m128i*>(p), _mm512_cvtsepi32_epi8(_mm512_cvtps_epi32(whole)));
}

// dots += four products of unsigned weights and signed values in each lane. In assembly because
// GCC 12 copies the accumulator around the intrinsic.
inline void dot(__m512i& dots, __m512i weights, __m512i values) {
  asm("vpdpbusd %2, %1, %0" : "+v"(dots) : "v"(weights), "v"(values));
}

// dots += two products of 16-bit values in each lane.
inline void dot_pairs(Ints& dots, Ints a, Ints b) {
  asm("vpdpwssd %2, %1, %0" : "+v"(dots) : "v"(a), "v"(b));
}

// sums[Rows][kBlock] += in[Rows] x one block of weights.
template <int Rows>
inline void multiply_tile(const uint8_t* weights, const Block* in, Prefetch ahead, float* sums) {
  __m512i dots[Rows][4];
#pragma GCC unroll 16
  for (int i = 0; i < Rows * 4; ++i) dots[i / 4][i % 4] = _mm512_set1_epi32(in[i / 4].offset);
#pragma GCC unroll 16
  for (int step = 0; step < 16; ++step) {
    ahead.step(step);
    __m512i w[4];
#pragma GCC unroll 4
    for (int v = 0; v < 4; ++v) w[v] = _mm512_loadu_si512(weights + step * 256 + v * 64);
#pragma GCC unroll 4
    for (int r = 0; r < Rows; ++r) {
      const __m512i values = splat_word(in[r].values + 4 * step);
#pragma GCC unroll 4
      for (int v = 0; v < 4; ++v) dot(dots[r][v], w[v], values);
    }
  }
#pragma GCC unroll 16
  for (int i = 0; i < Rows * 4; ++i) {
    float* sum = sums + i * kLanes;
    store(sum, fma(_mm512_cvtepi32_ps(dots[i / 4][i % 4]), splat(in[i / 4].scale), load(sum)));
  }
}

#include "vector.h"

}  // namespace

extern const Kernels avx512_vnni = kVector;

}  // namespace gpt2run
