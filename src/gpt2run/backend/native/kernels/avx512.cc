// The kernels for AVX-512 without VNNI: Intel's Skylake.
#include <immintrin.h>

#include "kernels.h"

namespace gpt2run {
namespace {

#include "avx512.h"

constexpr bool kNarrowPartials = true;

inline void dot_pairs(Ints& dots, Ints a, Ints b) {
  settle(dots = _mm512_add_epi32(dots, _mm512_madd_epi16(a, b)));
}
inline void dot_bytes(Ints& partial, Ints weights, Ints values) {
  settle(partial = _mm512_add_epi16(partial, _mm512_maddubs_epi16(weights, values)));
}
inline void add_partial(Ints& dots, Ints partial) {
  dots = _mm512_add_epi32(dots, _mm512_madd_epi16(partial, _mm512_set1_epi16(1)));
}

#include "vector.h"

}  // namespace

extern const Kernels avx512 = kVector;

}  // namespace gpt2run
