// What the AVX2 and AVX-512 files share. Each includes it inside its own anonymous namespace.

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
