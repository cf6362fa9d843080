// The kernels for AVX-512 with VNNI: Intel from Cascade Lake, AMD from Zen 4.
#include <immintrin.h>

#include "kernels.h"

namespace gpt2run {
namespace {

#include "avx512.h"

constexpr bool kNarrowPartials = false;

#if defined(__AVX512VNNI__)  // in assembly, because GCC 12 copies the sum around an intrinsic
inline void dot_pairs(Ints& dots, Ints a, Ints b) {
  asm("vpdpwssd %2, %1, %0" : "+v"(dots) : "v"(a), "v"(b));
}
inline void dot_bytes(Ints& partial, Ints weights, Ints values) {
  asm("vpdpbusd %2, %1, %0" : "+v"(partial) : "v"(weights), "v"(values));
}
#else  // for the tests' emulation on other CPUs
inline void dot_pairs(Ints& dots, Ints a, Ints b) { dots = _mm512_dpwssd_epi32(dots, a, b); }
inline void dot_bytes(Ints& partial, Ints weights, Ints values) {
  partial = _mm512_dpbusd_epi32(partial, weights, values);
}
#endif
inline void add_partial(Ints& dots, Ints partial) { dots = _mm512_add_epi32(dots, partial); }

#include "vector.h"

}  // namespace

extern const Kernels avx512_vnni = kVector;

}  // namespace gpt2run
