#pragma once

#include <array>
#include <kvpress/model/model.hpp>
#include <kvpress/press/runner.hpp>

#include "core/activation_type.hpp"
#include "model/checkpoint.hpp"
#include "ops/affine.hpp"

namespace kvpress::detail {

struct Mlp {
  ops::Affine gate;
  ops::Affine up;
  ops::Affine down;
};

/// Norm weights are float32, and undefined where the family has no such norm. Biases have the activations' type.
struct LayerWeights {
  at::Tensor attention_norm;
  std::array<ops::Affine, 3> query_key_value;
  at::Tensor query_norm;
  at::Tensor key_norm;
  ops::Affine output;
  at::Tensor attention_output_norm;
  at::Tensor mlp_norm;
  Mlp mlp;  ///< Unless there are experts
  ops::Affine router;
  std::vector<Mlp> experts;
  at::Tensor mlp_output_norm;
};

struct Weights {
  ops::Matrix embedding;  ///< [vocab, hidden]
  std::vector<LayerWeights> layers;
  at::Tensor final_norm;
  ops::Affine head;  ///< Shares the embedding's memory where the two are tied.
};

/// Checks each tensor against the config, and brings it to the type and the device that its `info` gives. If the
/// checkpoint has no tensors, it draws them.
Weights load_weights(const Checkpoint& checkpoint, WeightFormat format);

/// A copy of a layer with the adapter's changes added in.
LayerWeights adapted(const LayerWeights& weights, const Adapter& adapter, int64_t layer, at::ScalarType model_type);

}  // namespace kvpress::detail
