#include "layers.h"

#include <algorithm>
#include <cmath>

namespace gpt2run {
namespace {

constexpr int kRowsPerQuantiseTask = 4;
constexpr int kRowsPerPass = 64;  // whose sums, 16 kB, fit the first-level cache

void store_head(const Kernels& kernels, const KvCache& cache, const float* key, const float* value,
                int position, Half* keys, Half* values) {
  const int size = padded(cache.size);
  float* wide = scratch<float, struct Wide>(2 * size);
  Half* halves = scratch<Half, struct Halves>(2 * size);
  std::fill(std::copy_n(key, cache.size, wide), wide + size, 0.0f);
  std::fill(std::copy_n(value, cache.size, wide + size), wide + 2 * size, 0.0f);
  kernels.narrow(wide, 2 * size, halves);
  Half* column = keys + position / kBlock * size * kBlock + position % kBlock;
  for (int i = 0; i < cache.size; ++i) column[i * kBlock] = halves[i];
  for (int i = 0; i < size; i += kBlock) {
    std::copy_n(halves + size + i, kBlock, values + i * padded(cache.n_ctx) + position * kBlock);
  }
}

// Up to kQueryTile rows from `position` on. A row gives later positions a weight of exactly zero,
// so its result is the same in any tile.
void attend_tile(const Kernels& kernels, const KvCache& cache, const float* queries, int query_stride,
                 int rows, int position, const Half* keys, const Half* values, float* out,
                 int out_stride) {
  const int size = padded(cache.size), seen = position + rows, stride = padded(seen);
  float* scores = scratch<float, struct Scores>(kQueryTile * padded(cache.n_ctx));
  for (int first = 0; first < seen; first += kBlock) {
    kernels.weigh(queries, query_stride, rows, keys + first * size, cache.size, scores + first,
                  stride);
  }
  float totals[kQueryTile];
  for (int r = 0; r < rows; ++r) {
    float* row = scores + r * stride;
    std::fill(row + position + r + 1, row + stride, -INFINITY);
    const float top = kernels.maximum(row, stride, nullptr);
    totals[r] = kernels.exponentiate(row, stride, top, 1 / std::sqrt(float(cache.size)));
  }
  for (int first = 0; first < cache.size; first += kBlock) {
    alignas(64) float mixed[kQueryTile][kBlock];
    kernels.weigh(scores, stride, rows, values + first * padded(cache.n_ctx), seen, mixed[0], kBlock);
    for (int r = 0; r < rows; ++r) {
      const float share = 1 / totals[r];
      for (int i = 0; i < std::min(kBlock, cache.size - first); ++i) {
        out[r * out_stride + first + i] = mixed[r][i] * share;
      }
    }
  }
}

}  // namespace

void linear(Machine machine, const Linear& layer, const float* x, int rows, const float* residual,
            float* out) {
  if (rows == 0) return;
  const Kernels& kernels = machine.kernels;
  const int inputs = padded(layer.inputs), outputs = padded(layer.outputs);
  const int blocks = inputs / kBlock;
  Block* quantised = scratch<Block, struct Quantised>(size_t(blocks) * rows);  // [block][row]

  machine.pool.run((rows + kRowsPerQuantiseTask - 1) / kRowsPerQuantiseTask, [&](int task) {
    const int first = task * kRowsPerQuantiseTask;
    for (int r = first; r < std::min(rows, first + kRowsPerQuantiseTask); ++r) {
      const float* row = x + size_t(r) * inputs;
      if (layer.gain) {
        float* normalised = scratch<float, struct Normalised>(inputs);
        kernels.normalise(row, layer.inputs, layer.gain, layer.shift, layer.epsilon, normalised);
        row = normalised;
      }
      kernels.quantise(row, inputs, quantised + r, rows);
    }
  });

  machine.pool.run(outputs / kBlock, [&](int strip) {
    const int column = strip * kBlock;
    for (int o = column; o < column + kBlock; o += 16) {  // or `finish` would wait for memory
      __builtin_prefetch(layer.scale + o);
      __builtin_prefetch(layer.bias + o);
    }
    alignas(64) float sums[kRowsPerPass][kBlock];
    for (int first = 0; first < rows; first += kRowsPerPass) {
      const int count = std::min(kRowsPerPass, rows - first);
      kernels.multiply(layer.weights + size_t(column) * inputs, quantised + first, blocks, rows,
                       count, sums[0]);
      for (int r = 0; r < count; ++r) {
        const size_t at = size_t(first + r) * outputs + column;
        kernels.finish(sums[r], layer.scale + column, layer.bias + column, layer.gelu,
                       residual ? residual + at : nullptr, out + at);
      }
    }
  });
}

void attend(Machine machine, const KvCache& cache, const Span* spans, int span_count,
            const float* qkv, float* out) {
  const int width = cache.heads * cache.size;
  const int in_stride = padded(3 * width), out_stride = padded(width);
  std::vector<size_t> first_rows(span_count + 1);
  for (int s = 0; s < span_count; ++s) first_rows[s + 1] = first_rows[s] + spans[s].count;
  for (size_t r = 0; r < first_rows[span_count]; ++r) {
    std::fill(out + r * out_stride + width, out + (r + 1) * out_stride, 0.0f);
  }

  // Head by head, so that each thread gets its share of a long span.
  machine.pool.run(cache.heads * span_count, [&](int task) {
    const int head = task / span_count;
    const Span& span = spans[task % span_count];
    const size_t row = first_rows[task % span_count];
    const float* queries = qkv + row * in_stride + head * cache.size;
    Half* keys = cache.data + span.slot * cache.slot_stride + head * cache.head_stride();
    Half* values = keys + cache.head_stride() / 2;
    for (int r = 0; r < span.count; ++r) {
      const float* query = queries + size_t(r) * in_stride;
      store_head(machine.kernels, cache, query + width, query + 2 * width, span.start + r, keys,
                 values);
    }
    for (int r = 0; r < span.count; r += kQueryTile) {
      attend_tile(machine.kernels, cache, queries + size_t(r) * in_stride, in_stride,
                  std::min(kQueryTile, span.count - r), span.start + r, keys, values,
                  out + (row + r) * out_stride + head * cache.size, out_stride);
    }
  });
}

}  // namespace gpt2run
