// What the AVX2 and AVX-512 files share. Each includes it inside its own anonymous namespace.

// Asks for `lines` cache lines at each step of a loop. An address past the end does no harm.
struct Prefetch {
  const uint8_t* from;
  int lines;

  void step(int i) const {
    const uint8_t* line = from + i * lines * 64;
    if (lines > 0) __builtin_prefetch(line, 0, 2);
    if (lines > 1) __builtin_prefetch(line + 64, 0, 2);
    if (lines > 2) {
      __builtin_prefetch(line + 128, 0, 2);
      __builtin_prefetch(line + 192, 0, 2);
    }
  }
};

inline int32_t word_at(const void* p) {
  int32_t word;
  __builtin_memcpy(&word, p, 4);
  return word;
}

inline float sum_lanes(__m256 x) {
  __m128 four = _mm256_castps256_ps128(x) + _mm256_extractf128_ps(x, 1);
  four += _mm_movehl_ps(four, four);
  return four[0] + four[1];
}

inline float max_lanes(__m256 x) {
  __m128 four = _mm_max_ps(_mm256_castps256_ps128(x), _mm256_extractf128_ps(x, 1));
  four = _mm_max_ps(four, _mm_movehl_ps(four, four));
  return _mm_max_ss(four, _mm_movehdup_ps(four))[0];
}
