// A dense layer, with the layer norm before it and the GELU or the residual after it.
#include <algorithm>

#include "layers.h"

namespace gpt2run {
namespace {

constexpr int kRowsPerQuantiseTask = 4;
constexpr int kRowsPerPass = 64;  // whose sums, 16 kB, fit the first-level cache

}  // namespace

const Block* quantise_input(Machine machine, const Linear& layer, const float* x, int rows) {
  const Kernels& kernels = machine.kernels;
  const int inputs = padded(layer.inputs);
  Block* quantised = scratch<Block, struct Quantised>(size_t(inputs / kBlock) * rows);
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
  return quantised;
}

void linear(Machine machine, const Linear& layer, const float* x, int rows, const float* residual,
            float* out) {
  if (rows == 0) return;
  const Kernels& kernels = machine.kernels;
  const int inputs = padded(layer.inputs), outputs = padded(layer.outputs), blocks = inputs / kBlock;
  const Block* quantised = quantise_input(machine, layer, x, rows);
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

}  // namespace gpt2run
