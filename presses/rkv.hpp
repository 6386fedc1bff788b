#pragma once

#include <kvpress/press/scorer_press.hpp>

namespace kvpress {

/// R-KV: recent attention speaks for an entry, and likeness to other keys against it, as reasoning repeats itself. It
/// compares all pairs of a head's keys. https://arxiv.org/abs/2505.24133
struct RKVPress : ScorerPress<RKVPress> {
  static constexpr std::string_view name = "rkv";
  static constexpr std::string_view summary = "keeps what the last tokens attend to, unless other keys are alike";
  int64_t window_size = 8;
  int64_t kernel_size = 7;
  double mix_lambda = 0.1;
  double threshold = 0.5;

  static void options(auto& self, auto&& option) {
    option("window_size", self.window_size, "recent tokens whose attention counts; they always stay",
           Range::at_least(1));
    option("kernel_size", self.kernel_size, "width of the maximum over neighbours, odd", Range{1, 1 << 16});
    option("mix_lambda", self.mix_lambda, "the weight of attention; redundancy has the rest", Range::fraction());
    option("threshold", self.threshold, "the cosine above which two keys are alike", Range{-1, 1});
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
    const at::Tensor keys = view.keys();
    const at::Tensor mixed = mix_lambda * importance(view, keys.narrow(1, 0, earlier)) -
                             (1 - mix_lambda) * redundancy(keys).narrow(1, 0, earlier);
    return at::constant_pad_nd(mixed, {0, window});
  }

 private:
  at::Tensor importance(const LayerView& view, const at::Tensor& keys) const {
    const at::Tensor logits = at::bmm(view.queries().flatten(1, 2), keys.mT()) * view.scale();
    const at::Tensor attention = logits.unflatten(1, {view.shape().group_size(), -1}).amax(1).softmax(-1).mean(1);
    return at::max_pool1d(attention, kernel_size, 1, kernel_size / 2);
  }

  /// A key's mean cosine with the others, as a softmax. Each key spares the last one that is like it, so that of many
  /// repeats the newest stays. If none is like it, it spares the first.
  at::Tensor redundancy(const at::Tensor& keys) const {
    constexpr int64_t tile_cosines = int64_t{1} << 22;
    const int64_t entries = keys.size(1);
    const int64_t tile = std::max<int64_t>(16, tile_cosines / (keys.size(0) * entries));
    const at::Tensor directions = keys / (keys.norm(2, -1, true) + 1e-8);
    const at::Tensor columns = at::arange(entries, keys.options());
    const at::Tensor sums = at::zeros({keys.size(0), entries}, keys.options());
    for (int64_t first = 0; first < entries; first += tile) {
      const at::Tensor cosines = at::bmm(directions.slice(1, first, first + tile), directions.mT());
      cosines.diagonal(first, 1, 2).zero_();
      const at::Tensor spared = at::where(cosines > threshold, columns, 0).amax(2, true);
      sums.add_(cosines.scatter_(2, spared.to(at::kLong), 0).sum(1));
    }
    return (sums / entries).softmax(-1);
  }
};

}  // namespace kvpress
