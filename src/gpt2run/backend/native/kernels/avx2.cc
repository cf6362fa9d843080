// The kernels for AVX2 with FMA: all that Cloud Run promises.
#include <immintrin.h>

#include "kernels.h"

namespace gpt2run {
namespace {

#include "x86.h"

using Vec = __m256;
using Ints = __m256i;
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
inline Vec to_floats(Ints x) { return _mm256_cvtepi32_ps(x); }
inline Ints splat_word(const void* p) { return _mm256_set1_epi32(word_at(p)); }
inline Ints load_pairs(const int8_t* p) {
  return _mm256_cvtepi8_epi16(_mm_loadu_si128(reinterpret_cast<const __m128i*>(p)));
}
inline __m128i to_shorts(Vec x) {
  const Ints ints = _mm256_cvtps_epi32(x);
  return _mm_packs_epi32(_mm256_castsi256_si128(ints), _mm256_extracti128_si256(ints, 1));
}
inline void store_shorts(int16_t* p, Vec x) {
  _mm_storeu_si128(reinterpret_cast<__m128i*>(p), to_shorts(x));
}
inline void store_bytes(int8_t* p, Vec whole) {
  const __m128i shorts = to_shorts(whole);
  _mm_storel_epi64(reinterpret_cast<__m128i*>(p), _mm_packs_epi16(shorts, shorts));
}

// dots += two products of 16-bit values in each lane.
inline void dot_pairs(Ints& dots, Ints a, Ints b) {
  // In assembly so that the compiler does not regroup the sums and run out of registers.
  asm("vpaddd %1, %0, %0" : "+x"(dots) : "x"(_mm256_madd_epi16(a, b)));
}

// dots += four products of unsigned weights and signed values in each lane. vpmaddubsw would
// saturate on any values but a Block's.
inline void dot(Ints& dots, Ints weights, Ints values) {
  dot_pairs(dots, _mm256_maddubs_epi16(weights, values), _mm256_set1_epi16(1));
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
        const __m256i values = splat_word(in[r].values + 4 * step);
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

extern const Kernels avx2 = kVector;

}  // namespace gpt2run
