// The arithmetic that each instruction set provides.
//
// A row's result never depends on the rows beside it, which is why a seeded request gives the
// same text alone and under load. The vector versions also agree with each other bit for bit.
#pragma once

#include <cstddef>
#include <cstdint>

namespace gpt2run {

// Inputs per activation scale, and outputs per strip of weights. Every width is padded to it.
constexpr int kBlock = 64;
// Weights are stored as [strip][input / 4][kBlock outputs][4 inputs], each plus kWeightZero.
constexpr int kWeightZero = 128;
constexpr int kBlockBytes = kBlock * kBlock;
// The most query rows that one call of `multiply_wide` takes.
constexpr int kQueryTile = 4;
// exp() of anything lower is exactly 0, which keeps slow denormal numbers out of the sums.
constexpr float kLowestExponent = -60.0f;
// Bounds a scale in the KV cache, so that a weight of zero cancels whatever a slot last held.
constexpr float kLargestPeak = 1e30f;

using Half = uint16_t;

constexpr int padded(int n) { return (n + kBlock - 1) / kBlock * kBlock; }

// kBlock activations of one row, as `values * scale`. The scale also keeps the sum of each pair of
// values within 128, so that their products with two weights add up in 16 bits: 255 * 128 < 32768.
struct Block {
  int8_t values[kBlock];
  float scale;
  int32_t offset;  // -kWeightZero * sum(values): cancels the weights' zero point
};

// kBlock values of a query or of attention's weights. These take 16 bits, since one position often
// has a thousand times the weight of its neighbours.
struct WideBlock {
  int16_t values[kBlock];
  float scale;
};

// Unless a comment says otherwise, `n` is a multiple of kBlock.
struct Kernels {
  // Layer norm over `n` values of any count. All four arrays are padded with zeros.
  void (*normalise)(const float* x, int n, const float* gain, const float* shift, float epsilon,
                    float* out);
  // Writes block b to out[b * stride].
  void (*quantise)(const float* x, int n, Block* out, int stride);
  // sums[rows][kBlock] = in[blocks][stride] x one strip, for the first `rows` of `stride`.
  void (*multiply)(const uint8_t* strip, const Block* in, int blocks, int stride, int rows,
                   float* sums);
  // One row of a strip: out = gelu?(sums * scale + bias) + residual, which may be null.
  void (*finish)(const float* sums, const float* scale, const float* bias, bool gelu,
                 const float* residual, float* out);
  // Rounds a key or a value to bytes, and returns their one scale, which is always finite.
  float (*narrow)(const float* x, int n, int8_t* out);
  // One block of x * factors.
  void (*quantise_wide)(const float* x, const float* factors, WideBlock* out);
  // sums[r][0..kBlock) += (in[r] x block) * scales, where block is [input / 2][kBlock][2 inputs].
  // `next` is the memory that the following call will read.
  void (*multiply_wide)(const int8_t* block, const float* scales, const WideBlock* in, int rows,
                        const void* next, float* sums, int stride);
  // Returns the maximum, and writes each block's to `maxima` unless that is null.
  float (*maximum)(const float* x, int n, float* maxima);
  // x = exp((x - top) * factor), where top >= x. Returns the sum.
  float (*exponentiate)(float* x, int n, float top, float factor);
  // The sum of the values that are at least `floor`.
  float (*mass)(const float* x, int n, float floor);
};

// The kernels of this name, or null if this CPU cannot run them.
const Kernels* find_kernels(const char* name);

float widen(Half half);

}  // namespace gpt2run
