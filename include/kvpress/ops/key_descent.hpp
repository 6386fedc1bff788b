#pragma once

#include <ATen/core/Tensor.h>

// Moves keys so that their attention comes closer to a target: Adam (https://arxiv.org/abs/1412.6980) on the squared
// error of each head's output, and of the share of the attention that goes elsewhere.
namespace kvpress::ops {

/// Tensors are contiguous, and float32 unless stated.
struct KeyDescent {
  /// [heads, entries, queries]: the attention weights before any move, as shares of the target's denominator, times
  /// `emphasis`.
  at::Tensor weights;
  at::Tensor values;       ///< [heads, entries, dim]
  at::Tensor queries;      ///< [heads, queries, dim], bfloat16. Any run of them must be a fair sample.
  at::Tensor output;       ///< [heads, queries, dim]: what the entries should give
  at::Tensor elsewhere;    ///< [heads, queries]: the share that they should not get
  at::Tensor emphasis;     ///< [heads, queries]
  at::Tensor mass_weight;  ///< [heads]: of the error in `elsewhere`, beside that of the output
  at::Tensor first_bias;   ///< [heads, entries]: where the biases start
  at::Tensor key_rates;    ///< [heads, dim]: about how far a channel moves in the first step
  float bias_rate = 0;
  int64_t steps = 0;  ///< Each takes the next eighth of the queries, and is shorter than the last.
};

struct KeyMoves {
  at::Tensor keys;  ///< [heads, entries, dim]
  at::Tensor bias;  ///< [heads, entries]
};

/// The CPU's kernel takes one thread, and may round the factors of its products to bfloat16.
KeyMoves descend(const KeyDescent& descent);

}  // namespace kvpress::ops
