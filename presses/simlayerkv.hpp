#pragma once

#include <kvpress/press/scorer_press.hpp>

namespace kvpress {

/// SimLayerKV: a "lazy" layer, whose last queries look mostly at the ends of the context, keeps only those ends.
/// https://arxiv.org/abs/2410.13846
struct SimLayerKVPress : Press<SimLayerKVPress> {
  static constexpr std::string_view name = "simlayerkv";
  static constexpr std::string_view summary = "cuts lazy layers down to sinks and a window";
  double lazy_threshold = 1;
  int64_t n_last = 1;
  int64_t n_recent = 1024;
  int64_t n_initial = 4;

  static void options(auto& self, auto&& option) {
    option("lazy_threshold", self.lazy_threshold, "the attention to the ends above which a layer is lazy",
           Range::fraction());
    option("n_last", self.n_last, "the queries that decide", Range::at_least(1));
    option("n_recent", self.n_recent, "a lazy layer keeps n_recent - n_last recent tokens", Range::at_least(1));
    option("n_initial", self.n_initial, "and this many leading ones", Range::at_least(0));
  }

  void validate() const override {
    if (n_recent <= n_last) refuse("n_recent must be above n_last");
  }

  Schedule schedule() const override { return {.revisits = true}; }
  Needs needs() const override { return {.queries = n_last}; }

  void after_attention(Layer& layer) const override {
    if (lazy_threshold == 1) return layer.warn("simlayerkv has a lazy_threshold of 1, so it evicts nothing");
    if (layer.next_position() <= n_initial + n_recent + n_last) {
      return layer.warn("simlayerkv evicts nothing from a context of up to n_initial + n_recent + n_last tokens");
    }
    const at::Tensor positions = layer.positions();
    const at::Tensor age = layer.next_position() - positions;
    const at::Tensor attention = scoring::pack(
        layer, [](const LayerView& view) { return view.received_attention().mean(1) / view.query_count(); });
    const at::Tensor at_ends = (positions < n_initial) | ((age > n_last) & (age <= n_last + n_recent));
    // By way of the middle, as the first tokens may be in a protected span, which the layer does not show.
    const double in_middle = (attention * ~at_ends).sum().item<double>() / static_cast<double>(layer.heads());
    if (1 - in_middle > lazy_threshold) {
      layer.keep((positions < n_initial) | (age <= n_recent - n_last));
    }
  }
};

}  // namespace kvpress
