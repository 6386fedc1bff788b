#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <filesystem>
#include <kvpress/ops/linear.hpp>
#include <optional>
#include <vector>

#include "model/config.hpp"

namespace kvpress::detail {

/// Matrices have the model's type, norm weights are float32, and biases have the activations' type.
struct LayerWeights {
  at::Tensor attention_norm;
  std::array<ops::Projection, 3> query_key_value;
  at::Tensor query_norm;  ///< [head_dim], or undefined
  at::Tensor key_norm;
  ops::Projection output;
  at::Tensor mlp_norm;
  ops::Projection gate;
  ops::Projection up;
  ops::Projection down;
};

struct Weights {
  at::Tensor embedding;  ///< [vocab, hidden]
  std::vector<LayerWeights> layers;
  at::Tensor final_norm;
  ops::Projection head;  ///< Shares the embedding's memory where the two are tied.
};

/// The CPU computes in float32 whatever the weights' type; a GPU computes in that type.
inline at::ScalarType activation_type(at::ScalarType weights, at::Device device) {
  return device.is_cpu() ? at::kFloat : weights;
}

/// Reads a checkpoint's weights, sharded or not, and checks each against `config`. Without a `dtype` they take the
/// checkpoint's. Matrices that need no conversion stay in the mapped file.
Weights read_weights(const std::filesystem::path& folder, const ModelConfig& config,
                     std::optional<at::ScalarType> dtype, at::Device device);

}  // namespace kvpress::detail
