#pragma once

#include <filesystem>
#include <kvpress/core/model_info.hpp>
#include <kvpress/core/token.hpp>
#include <kvpress/ops/linear.hpp>

#include "model/families.hpp"

namespace kvpress::detail {

/// What config.json and generation_config.json say, in the decoder's terms and checked for consistency.
struct ModelConfig : Architecture {
  ModelInfo info;  ///< Layers with the same RoPE share its frequencies() tensor.
  int64_t vocab_size = 0;
  int64_t intermediate_size = 0;
  double norm_epsilon = 0;
  ops::Activation activation = ops::Activation::silu;
  std::vector<TokenId> stop_tokens;
  bool tied_embeddings = false;
  bool attention_bias = false;
  std::optional<at::ScalarType> dtype;
  uint64_t digest = 0;  ///< Of the settings that shape the results.
};

ModelConfig read_config(const std::filesystem::path& folder);

}  // namespace kvpress::detail
