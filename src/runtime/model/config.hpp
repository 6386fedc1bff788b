#pragma once

#include <filesystem>
#include <kvpress/core/model_info.hpp>
#include <kvpress/core/token.hpp>
#include <kvpress/ops/linear.hpp>

#include "model/families.hpp"

namespace kvpress::detail {

/// A mixture of experts, which some layers have in place of one MLP.
struct Experts {
  int64_t count = 0;
  int64_t used = 0;  ///< By each token
  int64_t intermediate_size = 0;
  bool normalized = false;  ///< The shares of those that are used add up to 1.
  std::vector<bool> by_layer;

  bool serve(int64_t layer) const { return count > 0 && by_layer[layer]; }
};

/// A query is multiplied by 1 + beta × ln(1 + floor(position / length)).
struct QueryGrowth {
  double beta = 0;
  int64_t length = 1;
};

/// Which linear maps may have a bias in the checkpoint.
struct Biases {
  bool query_key_value = false;
  bool attention_output = false;
  bool mlp = false;
  bool head = false;
  bool are_stated = true;  ///< By a config, so that those of queries, keys and values must be there
};

/// What config.json and generation_config.json say, in the decoder's terms and checked for consistency.
struct ModelConfig : Architecture {
  ModelInfo info;  ///< Layers with the same RoPE share its frequencies() tensor.
  int64_t vocab_size = 0;
  int64_t intermediate_size = 0;
  double norm_epsilon = 0;
  ops::Activation activation = ops::Activation::silu;
  Experts experts;
  std::optional<QueryGrowth> query_growth;
  double embedding_multiplier = 1;
  double residual_multiplier = 1;
  double logit_divisor = 1;
  std::vector<TokenId> stop_tokens;
  bool tied_embeddings = false;
  Biases biases;
  std::optional<at::ScalarType> dtype;
  uint64_t digest = 0;  ///< Of the settings that shape the results.
};

ModelConfig read_config(const std::filesystem::path& folder);

/// From the contents of a config.json alone. Errors name `source`.
ModelConfig parse_config(const Json& document, const std::string& source);

}  // namespace kvpress::detail
