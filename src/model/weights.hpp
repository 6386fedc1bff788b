#pragma once

#include <array>
#include <kvpress/press/runner.hpp>

#include "core/activation_type.hpp"
#include "model/config.hpp"

namespace kvpress::detail {

/// Matrices have the model's type, norm weights are float32, and biases have the activations' type.
struct LayerWeights {
  at::Tensor attention_norm;
  std::array<ops::Projection, 3> query_key_value;
  at::Tensor query_norm;  ///< [head_dim], or undefined
  at::Tensor key_norm;
  ops::Projection output;
  at::Tensor attention_output_norm;  ///< Or undefined
  at::Tensor mlp_norm;
  ops::Projection gate;
  ops::Projection up;
  ops::Projection down;
  at::Tensor mlp_output_norm;  ///< Or undefined
};

struct Weights {
  at::Tensor embedding;  ///< [vocab, hidden]
  std::vector<LayerWeights> layers;
  at::Tensor final_norm;
  ops::Projection head;  ///< Shares the embedding's memory where the two are tied.
};

using TensorMap = std::map<std::string, at::Tensor>;

/// Maps a checkpoint's files, sharded or not. Names are as in a text-only model: "model.layers.0…".
TensorMap map_checkpoint(const std::filesystem::path& folder);

/// The type of the checkpoint's matrices.
at::ScalarType stored_type(const TensorMap& tensors, const std::filesystem::path& folder);

/// Checks each tensor against `config`, and brings it to the type and the device that config.info gives. Matrices that
/// need neither stay in the mapped file.
Weights arrange_weights(const TensorMap& tensors, const std::filesystem::path& folder, const ModelConfig& config);

/// Draws the weights that `config` implies, each on its device.
Weights random_weights(const ModelConfig& config);

/// A copy of a layer with the adapter's changes added in.
LayerWeights adapted(const LayerWeights& weights, const Adapter& adapter, int64_t layer);

}  // namespace kvpress::detail
