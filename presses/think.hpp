#pragma once

#include <kvpress/press/scorer_press.hpp>

namespace kvpress {

/// ThinK: zeroes the key channels that matter least to the last queries. Later keys keep all their channels and share
/// rows with these, so it frees no memory; it shows what pruning channels would cost. https://arxiv.org/abs/2407.21018
struct ThinKPress : Press<ThinKPress> {
  static constexpr std::string_view name = "think";
  static constexpr std::string_view summary = "zeroes the least useful key channels; frees no memory";
  double key_channel_compression_ratio = 0;
  int64_t window_size = 32;

  static void options(auto& self, auto&& option) {
    option("key_channel_compression_ratio", self.key_channel_compression_ratio, "the share of channels to zero",
           Range::ratio());
    option("window_size", self.window_size, "recent tokens whose queries count", Range::at_least(1));
  }

  Needs needs() const override { return {.queries = window_size}; }

  void after_attention(Layer& layer) const override {
    const int64_t count = floor_share(layer.shape().head_dim, key_channel_compression_ratio);
    if (count == 0) return layer.warn("think has no key_channel_compression_ratio, so it changes nothing");
    layer.warn("think zeroes key channels, but frees no memory");
    for (int64_t head = 0; head < layer.heads(); ++head) {
      const LayerView view = layer.view(head);
      const at::Tensor energy =
          view.queries().square().mean({0, 1, 2}) * view.keys().square().mean(at::IntArrayRef{0, 1});
      editing::mask_key_channels(layer, head, ranks(energy) < count);
    }
  }
};

}  // namespace kvpress
