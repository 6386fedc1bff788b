#pragma once

#include <kvpress/press/scorer_press.hpp>

namespace kvpress {

/// SnapKV. https://arxiv.org/abs/2404.14469
struct SnapKVPress : ScorerPress<SnapKVPress> {
  static constexpr std::string_view name = "snapkv";
  static constexpr std::string_view summary = "keeps what the last tokens attend to";
  int64_t window_size = 64;
  int64_t kernel_size = 5;

  static void options(auto& self, auto&& option) {
    option("window_size", self.window_size, "recent tokens whose attention counts; they always stay",
           Range::at_least(1));
    option("kernel_size", self.kernel_size, "width of the smoothing over neighbours, odd", Range{1, 1 << 16});
  }

  void validate() const override {
    if (kernel_size % 2 == 0) refuse("kernel_size must be odd");
  }

  Needs needs() const override { return {.queries = window_size}; }
  Pins pins(const Extent& extent) const override { return {.recent = extent.queries}; }

  at::Tensor score(const LayerView& view) const override {
    const int64_t window = std::min(view.query_count(), view.entries());
    const int64_t earlier = view.entries() - window;
    if (earlier == 0 || window == 0) return at::zeros({view.heads(), view.entries()}, view.options());
    const at::Tensor attention = view.received_attention().narrow(2, 0, earlier).mean(1) / window;
    return at::constant_pad_nd(at::avg_pool1d(attention, kernel_size, 1, kernel_size / 2), {0, window});
  }
};

}  // namespace kvpress
