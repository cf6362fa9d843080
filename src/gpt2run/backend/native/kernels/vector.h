// The vector kernels, written once. An instruction set's file includes this inside its own
// anonymous namespace, after defining `Vec`, `kLanes`, `kRegisters`, the small functions on `Vec`
// and `multiply_tile`.
//
// Sums run in kBlock lanes and are folded in one fixed order, whatever the width of a register.
// Nothing here may use a template of the standard library: the linker could hand that copy, with
// its wide instructions, to a CPU that lacks them.

constexpr int kVecs = kBlock / kLanes;

inline float fold(Vec (&sums)[kVecs]) {
  for (int half = kVecs / 2; half > 0; half /= 2) {
    for (int v = 0; v < half; ++v) sums[v] += sums[v + half];
  }
  return sum_lanes(sums[0]);
}

// The sum of term(i) over the vectors at i = 0, kLanes, ... n.
template <class Term>
inline float sum_over(int n, Term term) {
  Vec sums[kVecs] = {};
  for (int i = 0; i < n; i += kBlock) {
#pragma GCC unroll 8
    for (int v = 0; v < kVecs; ++v) sums[v] += term(i + v * kLanes);
  }
  return fold(sums);
}

// exp(x) = 2^k exp(r) with |r| <= ln(2) / 2, and exp(r) by its series. Needs x < 88.
inline Vec exp(Vec x) {
  const Vec bounded = max(x, splat(kLowestExponent));
  const Vec k = round(bounded * splat(1.44269504f));
  const Vec r = fma(k, splat(-1.42860677e-6f), fma(k, splat(-0.693145752f), bounded));
  Vec series = splat(1.0f / 720);
  constexpr float kTerms[] = {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f};
#pragma GCC unroll 6
  for (float term : kTerms) series = fma(series, r, splat(term));
  return keep_where_at_least(series * power_of_two(k), x, splat(kLowestExponent));
}

void normalise(const float* x, int n, const float* gain, const float* shift, float epsilon,
               float* out) {
  const int width = padded(n);
  const Vec mean = splat(sum_over(width, [&](int i) { return load(x + i); }) / n);
  for (int i = 0; i < width; i += kLanes) store(out + i, load(x + i) - mean);
  for (int i = n; i < width; ++i) out[i] = 0;
  const float squares = sum_over(width, [&](int i) { return load(out + i) * load(out + i); });
  const Vec factor = splat(1 / __builtin_sqrtf(squares / n + epsilon));
  for (int i = 0; i < width; i += kLanes) {
    store(out + i, fma(load(out + i) * factor, load(gain + i), load(shift + i)));
  }
}

void quantise(const float* x, int n, Block* out, int stride) {
  for (; n > 0; n -= kBlock, x += kBlock, out += stride) {
    Vec peaks = splat(1e-30f), sum = {};
    for (int i = 0; i < kBlock; i += kLanes) {
      const Vec each = load(x + i), pairs = each + swap_pairs(each);
      peaks = max(max(max(each, -each), max(pairs, -pairs)), peaks);
    }
    const float peak = max_lanes(peaks);
    for (int i = 0; i < kBlock; i += kLanes) {
      const Vec whole = round(load(x + i) * splat(127 / peak));
      store_bytes(out->values + i, whole);
      sum += whole;
    }
    out->scale = peak / 127;
    out->offset = int32_t(-kWeightZero * sum_lanes(sum));
  }
}

// One sequence is bound by memory, so the weights a little further on are always on their way.
constexpr int kPrefetchBytes = 2 * kBlockBytes;

void multiply(const uint8_t* strip, const Block* in, int blocks, int stride, int rows,
              float* sums) {
  for (int i = 0; i < rows * kBlock; i += kLanes) store(sums + i, Vec{});
  // A block of weights stays in the first-level cache while tiles of four rows pass over it. A
  // tile takes 16 steps, so up to four tiles share the work of asking for a later block's 64 lines.
  const int lines = rows > 12 ? 1 : rows > 4 ? 2 : 4;
  for (int b = 0; b < blocks; ++b, strip += kBlockBytes, in += stride) {
    for (int r = 0; r < rows; r += 4) {
      const int asked = r / 4 * 16 * lines * 64;
      const Prefetch ahead = {strip + kPrefetchBytes + asked, asked < kBlockBytes ? lines : 0};
      float* tile = sums + r * kBlock;
      switch (rows - r) {
        case 1: multiply_tile<1>(strip, in + r, ahead, tile); break;
        case 2: multiply_tile<2>(strip, in + r, ahead, tile); break;
        case 3: multiply_tile<3>(strip, in + r, ahead, tile); break;
        default: multiply_tile<4>(strip, in + r, ahead, tile);
      }
    }
  }
}

void finish(const float* sums, const float* scale, const float* bias, bool gelu,
            const float* residual, float* out) {
#pragma GCC unroll 4
  for (int o = 0; o < kBlock; o += kLanes) {
    Vec y = fma(load(sums + o), load(scale + o), load(bias + o));
    if (gelu) {  // (1 + tanh(u)) / 2 = 1 / (1 + exp(-2u))
      const Vec exponent = y * fma(y * y, splat(-0.0713548163f), splat(-1.59576912f));
      y /= splat(1) + exp(min(exponent, splat(-kLowestExponent)));
    }
    store(out + o, residual ? y + load(residual + o) : y);
  }
}

void narrow(const float* x, int n, Half* out) {
  for (int i = 0; i < n; i += kLanes) {
    store_halves(out + i, min(max(load(x + i), splat(-kLargestHalf)), splat(kLargestHalf)));
  }
}

template <int Rows>
inline void weigh_tile(const float* a, int a_stride, const Half* m, int n, float* out,
                       int out_stride) {
  // As many columns at a time as half the registers can hold sums for.
  constexpr int kFit = kRegisters / 2 / (Rows == 3 ? 4 : Rows);
  constexpr int kColumns = kFit < kVecs ? kFit : kVecs;
  for (int first = 0; first < kBlock; first += kColumns * kLanes) {
    Vec sums[Rows][kColumns] = {};
    for (int i = 0; i < n; ++i) {
      if (Rows == 1) Prefetch{reinterpret_cast<const uint8_t*>(m) + kBlockBytes, 2}.step(i);
#pragma GCC unroll 8
      for (int c = 0; c < kColumns; ++c) {
        const Vec values = load_halves(m + i * kBlock + first + c * kLanes);
#pragma GCC unroll 4
        for (int r = 0; r < Rows; ++r) {
          sums[r][c] = fma(splat(a[r * a_stride + i]), values, sums[r][c]);
        }
      }
    }
#pragma GCC unroll 4
    for (int r = 0; r < Rows; ++r) {
#pragma GCC unroll 8
      for (int c = 0; c < kColumns; ++c) store(out + r * out_stride + first + c * kLanes, sums[r][c]);
    }
  }
}

void weigh(const float* a, int a_stride, int rows, const Half* m, int n, float* out,
           int out_stride) {
  switch (rows) {
    case 1: return weigh_tile<1>(a, a_stride, m, n, out, out_stride);
    case 2: return weigh_tile<2>(a, a_stride, m, n, out, out_stride);
    case 3: return weigh_tile<3>(a, a_stride, m, n, out, out_stride);
    default: return weigh_tile<kQueryTile>(a, a_stride, m, n, out, out_stride);
  }
}

float maximum(const float* x, int n, float* maxima) {
  Vec all = load(x);
  for (int i = 0; i < n; i += kBlock) {
    Vec block = load(x + i);
    for (int v = 1; v < kVecs; ++v) block = max(block, load(x + i + v * kLanes));
    if (maxima) *maxima++ = max_lanes(block);
    all = max(all, block);
  }
  return max_lanes(all);
}

float exponentiate(float* x, int n, float top, float factor) {
  return sum_over(n, [&](int i) {
    const Vec y = exp((load(x + i) - splat(top)) * splat(factor));
    store(x + i, y);
    return y;
  });
}

float mass(const float* x, int n, float floor) {
  return sum_over(n, [&](int i) {
    return keep_where_at_least(load(x + i), load(x + i), splat(floor));
  });
}

constexpr Kernels kVector = {normalise, quantise, multiply,     finish, narrow,
                             weigh,     maximum,  exponentiate, mass};
