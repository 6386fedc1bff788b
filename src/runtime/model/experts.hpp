#pragma once

#include "model/weights.hpp"

namespace kvpress::detail {

/// The weighted sum of the experts that the router picks for each of `input`'s tokens: [tokens, hidden]. Each expert
/// that is picked runs once, on all of its tokens, and no other is read. The host waits for the router.
at::Tensor mix_experts(const at::Tensor& input, const LayerWeights& layer, const ModelConfig& config);

}  // namespace kvpress::detail
