#pragma once

#include <kvpress/model/model.hpp>

#include "model/weights.hpp"

namespace kvpress::detail {

/// The one forward pass of all families, for any mix of phases. It reaches the cache only through the public Step.
struct Decoder {
  ModelConfig config;
  Weights weights;

  /// Returns the float32 logits of `rows` (rising), on the last layer's device; undefined if there are none.
  at::Tensor run(Step& step, const Pass& pass, std::span<const int64_t> rows, const Progress& progress = {}) const;

 private:
  at::Tensor embed(const Pass& pass) const;
  Activations project(const LayerWeights& layer, const at::Tensor& hidden, const Rope::Angles& angles) const;
  void add_block(const at::Tensor& hidden, const at::Tensor& input, const ops::Projection& projection,
                 const at::Tensor& output_norm) const;
  void finish_layer(const LayerWeights& layer, const at::Tensor& hidden, const at::Tensor& attended) const;
};

}  // namespace kvpress::detail
