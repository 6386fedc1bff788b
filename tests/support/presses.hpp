#pragma once

#include <functional>
#include <kvpress/press/scorer_press.hpp>

namespace kvpress::test {

/// Feeds `tokens` of random activations to `model`, which has one layer, and shows that as a press would get it.
void look_at_layer(const ModelInfo& model, int64_t tokens, const std::function<void(const Layer&)>& look);

}  // namespace kvpress::test
