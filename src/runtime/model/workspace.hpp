#pragma once

#include "model/config.hpp"

namespace kvpress::detail {

/// Where a pass of a fixed number of rows keeps its activations, made once for many passes. An empty one lets each op
/// take new memory.
struct Workspace {
  static Workspace for_rows(const ModelConfig& config, int64_t rows);
  int64_t rows() const { return tokens.defined() ? tokens.size(0) : 0; }
  /// Views, for a smaller pass.
  Workspace first_rows(int64_t count) const;

  at::Tensor tokens;        ///< [rows], int64. If defined, it stands for the pass's own.
  at::Tensor query_scales;  ///< [rows, 1, 1], float32, if the model has them
  at::Tensor hidden;        ///< [rows, hidden]
  /// These two hold all layers, because presses read them after the pass.
  at::Tensor attention_inputs;  ///< [layers, rows, hidden]
  at::Tensor projections;       ///< [layers, rows, (query heads + 2 × kv heads) × dim]
  at::Tensor joined_heads;      ///< [2, rows, query heads × dim]: before and after a norm over all heads
  at::Tensor normed;            ///< [rows, hidden]: the input of the MLP, and of the head
  at::Tensor block_output;      ///< [rows, hidden], before its norm
  at::Tensor gate_and_up;       ///< [rows, 2 × intermediate]
  at::Tensor gated;             ///< [rows, intermediate]
  at::Tensor head_output;       ///< [rows, vocab]
  at::Tensor logits;            ///< The same in float32
};

}  // namespace kvpress::detail
