#pragma once

#include <ATen/core/Tensor.h>

#include <filesystem>
#include <kvpress/core/rope.hpp>
#include <kvpress/core/token.hpp>
#include <kvpress/ops/linear.hpp>
#include <optional>
#include <string>
#include <vector>

namespace kvpress::detail {

struct LayerConfig {
  Rope rope;
  int64_t sliding_window = 0;  ///< 0 for full attention
};

/// What config.json and generation_config.json say, in the decoder's terms and checked for consistency.
struct ModelConfig {
  std::string family;  ///< model_type
  int64_t vocab_size = 0;
  int64_t hidden_size = 0;
  int64_t intermediate_size = 0;
  int64_t query_heads = 0;
  int64_t kv_heads = 0;
  int64_t head_dim = 0;
  int64_t max_positions = 0;
  double norm_epsilon = 0;
  double attention_scale = 0;
  ops::Activation activation = ops::Activation::silu;
  std::vector<LayerConfig> layers;  ///< Layers with the same RoPE share its frequencies() tensor.
  std::vector<TokenId> stop_tokens;
  bool tied_embeddings = false;
  std::optional<at::ScalarType> dtype;
};

ModelConfig read_config(const std::filesystem::path& folder);

}  // namespace kvpress::detail
