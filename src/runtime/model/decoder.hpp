#pragma once

#include <kvpress/model/model.hpp>

#include "model/weights.hpp"
#include "model/workspace.hpp"

namespace kvpress::detail {

/// The one forward pass of all families and devices, for any mix of phases. It reaches the cache only through the
/// public Step.
struct Decoder {
  ModelConfig config;
  Weights weights;

  /// Returns the float32 logits of `rows` (rising), on the last layer's device; undefined if there are none.
  at::Tensor run(Step& step, const Pass& pass, std::span<const int64_t> rows, const Pause& pause = {},
                 const Workspace& space = {}) const;
  /// The two halves of that: up to the last layer's hidden states of `rows`, and from some of those to their logits.
  at::Tensor run_layers(Step& step, const Pass& pass, std::span<const int64_t> rows, const Pause& pause = {},
                        const Workspace& space = {}) const;
  at::Tensor logits_of(const at::Tensor& hidden, const Workspace& space = {}) const;

  /// As views of `projected`, which is [tokens, (query heads + 2 × kv heads) × dim].
  Activations activations(const LayerWeights& layer, const at::Tensor& input, const at::Tensor& projected) const;

  /// What multiplies the queries at `positions`: float32 [tokens, 1, 1]. Undefined for most families.
  at::Tensor query_scales(const at::Tensor& positions) const;

  /// Experts need the host in the middle of a pass.
  bool can_replay() const { return config.experts.count == 0; }

 private:
  at::Tensor embed(const Pass& pass, const Workspace& space) const;
  Activations project(const LayerWeights& layer, int64_t index, const at::Tensor& hidden, const at::Tensor& scales,
                      const Workspace& space) const;
  void add_block(const at::Tensor& hidden, const at::Tensor& input, const ops::Affine& map,
                 const at::Tensor& output_norm, const Workspace& space) const;
  void add_mlp(const LayerWeights& layer, const at::Tensor& hidden, const Workspace& space) const;
  void finish_layer(const LayerWeights& layer, const at::Tensor& hidden, const at::Tensor& attended,
                    const Workspace& space) const;
};

}  // namespace kvpress::detail
