// The kernels for AVX2 with FMA and F16C: all that Cloud Run promises.
#include <immintrin.h>

#include "kernels.h"

namespace gpt2run {
namespace {

#include "x86.h"

using Vec = __m256;
constexpr int kLanes = 8, kRegisters = 16;

inline Vec splat(float x) { return _mm256_set1_ps(x); }
inline Vec load(const float* p) { return _mm256_loadu_ps(p); }
inline void store(float* p, Vec x) { _mm256_storeu_ps(p, x); }
inline Vec fma(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }
inline Vec max(Vec a, Vec b) { return _mm256_max_ps(a, b); }
inline Vec min(Vec a, Vec b) { return _mm256_min_ps(a, b); }
inline Vec round(Vec x) { return _mm256_round_ps(x, _MM_FROUND_NO_EXC); }
inline Vec swap_pairs(Vec x) { return _mm256_permute_ps(x, 0xB1); }
inline Vec power_of_two(Vec k) {
  return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtps_epi32(k + splat(127)), 23));
}
inline Vec keep_where_at_least(Vec value, Vec x, Vec floor) {
  return _mm256_and_ps(_mm256_cmp_ps(x, floor, _CMP_GE_OQ), value);
}
inline Vec load_halves(const Half* p) {
  return _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(p)));
}
inline void store_halves(Half* p, Vec x) {
  _mm_storeu_si128(reinterpret_cast<__m128i*>(p), _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}
inline void store_bytes(int8_t* p, Vec whole) {
  const __m256i ints = _mm256_cvtps_epi32(whole);
  const __m128i shorts =
      _mm_packs_epi32(_mm256_castsi256_si128(ints), _mm256_extracti128_si256(ints, 1));
  _mm_storel_epi64(reinterpret_cast<__m128i*>(p), _mm_packs_epi16(shorts, shorts));
}

// dots += four products of unsigned weights and signed values in each lane. vpmaddubsw would
// saturate on any values but a Block's.
inline void dot(__m256i& dots, __m256i weights, __m256i values) {
  const __m256i four = _mm256_madd_epi16(_mm256_maddubs_epi16(weights, values), _mm256_set1_epi16(1));
  // In assembly so that the compiler does not regroup the sums and run out of registers.
  asm("vpaddd %1, %0, %0" : "+x"(dots) : "x"(four));
}

// sums[Rows][kBlock] += in[Rows] x one block of weights.
template <int Rows>
inline void multiply_tile(const uint8_t* weights, const Block* in, Prefetch ahead, float* sums) {
  constexpr int kColumns = Rows == 1 ? 8 : Rows == 2 ? 4 : 2;
  for (int pass = 0; pass < 8 / kColumns; ++pass) {
    const int first = pass * kColumns * kLanes;
    __m256i dots[Rows][kColumns];
#pragma GCC unroll 8
    for (int i = 0; i < Rows * kColumns; ++i) {
      dots[i / kColumns][i % kColumns] = _mm256_set1_epi32(in[i / kColumns].offset);
    }
#pragma GCC unroll 16
    for (int step = 0; step < 16; ++step) {
      if (step % (8 / kColumns) == 0) ahead.step((pass * 16 + step) / (8 / kColumns));
      const auto* w = reinterpret_cast<const __m256i*>(weights + step * 256 + first * 4);
#pragma GCC unroll 4
      for (int r = 0; r < Rows; ++r) {
        const __m256i values = _mm256_set1_epi32(four_values(in[r], step));
#pragma GCC unroll 8
        for (int v = 0; v < kColumns; ++v) dot(dots[r][v], _mm256_loadu_si256(w + v), values);
      }
    }
#pragma GCC unroll 8
    for (int i = 0; i < Rows * kColumns; ++i) {
      const int r = i / kColumns, v = i % kColumns;
      float* sum = sums + r * kBlock + first + v * kLanes;
      store(sum, fma(_mm256_cvtepi32_ps(dots[r][v]), splat(in[r].scale), load(sum)));
    }
  }
}

#include "vector.h"

}  // namespace

const Kernels kAvx2 = kVector;

}  // namespace gpt2run
