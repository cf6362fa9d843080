// Causal attention over the int8 KV cache.
#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>

#include "layers.h"

namespace gpt2run {
namespace {

constexpr std::array<float, kBlock> kOnes = [] {
  std::array<float, kBlock> ones{};
  for (float& one : ones) one = 1;
  return ones;
}();

// The keys, or the values, of one head of one sequence.
struct Stored {
  uint8_t* data;
  int64_t block_stride;

  float* scales(int block) const { return reinterpret_cast<float*>(data + block * block_stride); }
  int8_t* bytes(int block, int first_channel = 0) const {
    return reinterpret_cast<int8_t*>(scales(block) + kBlock) + first_channel * kBlock;
  }
};

struct Head {
  const Kernels& kernels;
  int size;
  Stored keys, values;

  // Copies a query, a key or a value, with zeros up to a whole block.
  const float* pad(const float* x) const {
    if (size % kBlock == 0) return x;
    float* copy = scratch<float, struct Padded>(padded(size));
    std::fill(std::copy_n(x, size, copy), copy + padded(size), 0.0f);
    return copy;
  }

  void store(const float* key, const float* value, int position) const {
    const int block = position / kBlock, at = position % kBlock, width = padded(size);
    int8_t* narrowed = scratch<int8_t, struct Narrowed>(width);
    keys.scales(block)[at] = kernels.narrow(pad(key), width, narrowed);
    int8_t* column = keys.bytes(block) + 2 * at;
    for (int i = 0; i < width; i += 2) std::memcpy(column + i * kBlock, narrowed + i, 2);

    values.scales(block)[at] = kernels.narrow(pad(value), width, narrowed);
    for (int first = 0; first < width; first += kBlock) {
      int8_t* row = values.bytes(block, first) + at / 2 * 2 * kBlock + at % 2;
      for (int i = 0; i < kBlock; ++i) row[2 * i] = narrowed[first + i];
    }
  }

  // Up to kQueryTile rows from `position` on. A row gives later positions a weight of exactly zero,
  // so its result is the same in any tile.
  void attend(const float* queries, int query_stride, int rows, int position, float* out,
              int out_stride) const {
    const int stride = padded(position + rows), blocks = stride / kBlock;
    float* scores = scratch<float, struct Scores>(kQueryTile * stride);
    std::fill_n(scores, rows * stride, 0.0f);
    WideBlock in[kQueryTile];
    for (int first = 0; first < size; first += kBlock) {
      for (int r = 0; r < rows; ++r) {
        kernels.quantise_wide(pad(queries + r * query_stride) + first, kOnes.data(), in + r);
      }
      for (int b = 0; b < blocks; ++b) {
        const float* next = b + 1 < blocks ? keys.scales(b + 1) : values.scales(0);
        kernels.multiply_wide(keys.bytes(b, first), keys.scales(b), in, rows, next,
                              scores + b * kBlock, stride);
      }
    }
    float totals[kQueryTile];
    for (int r = 0; r < rows; ++r) {
      float* row = scores + r * stride;
      std::fill(row + position + r + 1, row + stride, -INFINITY);
      const float top = kernels.maximum(row, stride, nullptr);
      totals[r] = kernels.exponentiate(row, stride, top, 1 / std::sqrt(float(size)));
    }
    for (int first = 0; first < size; first += kBlock) {
      alignas(64) float mixed[kQueryTile][kBlock];
      std::fill_n(mixed[0], rows * kBlock, 0.0f);
      for (int b = 0; b < blocks; ++b) {
        for (int r = 0; r < rows; ++r) {
          kernels.quantise_wide(scores + r * stride + b * kBlock, values.scales(b), in + r);
        }
        // The next head's keys follow this head's values.
        const void* next = values.bytes(0, padded(size));
        if (b + 1 < blocks) next = values.scales(b + 1);
        kernels.multiply_wide(values.bytes(b, first), kOnes.data(), in, rows, next, mixed[0], kBlock);
      }
      for (int r = 0; r < rows; ++r) {
        const float share = 1 / totals[r];
        for (int i = 0; i < std::min(kBlock, size - first); ++i) {
          out[r * out_stride + first + i] = mixed[r][i] * share;
        }
      }
    }
  }
};

}  // namespace

void attend(Machine machine, const KvCache& cache, const Span* spans, int span_count,
            const float* qkv, float* out) {
  const int width = cache.heads * cache.size;
  const int in_stride = padded(3 * width), out_stride = padded(width);
  std::vector<size_t> first_rows(span_count + 1);
  for (int s = 0; s < span_count; ++s) first_rows[s + 1] = first_rows[s] + spans[s].count;
  for (size_t r = 0; r < first_rows[span_count]; ++r) {
    std::fill(out + r * out_stride + width, out + (r + 1) * out_stride, 0.0f);
  }

  machine.pool.run(cache.heads * span_count, [&](int task) {
    const int number = task % cache.heads;
    const Span& span = spans[task / cache.heads];
    const size_t row = first_rows[task / cache.heads];
    uint8_t* keys = cache.data + span.slot * cache.slot_stride + number * 2 * cache.half_bytes();
    const Head head = {machine.kernels, cache.size, {keys, cache.block_stride},
                       {keys + cache.half_bytes(), cache.block_stride}};
    const float* queries = qkv + row * in_stride + number * cache.size;
    for (int r = 0; r < span.count; ++r) {
      const float* query = queries + size_t(r) * in_stride;
      head.store(query + width, query + 2 * width, span.start + r);
    }
    for (int r = 0; r < span.count; r += kQueryTile) {
      head.attend(queries + size_t(r) * in_stride, in_stride, std::min(kQueryTile, span.count - r),
                  span.start + r, out + (row + r) * out_stride + number * cache.size, out_stride);
    }
  });
}

}  // namespace gpt2run
