#pragma once

#include <kvpress/press/scorer_press.hpp>

namespace kvpress {

/// LagKV: a token matters if it stands out against the block of tokens after it. https://arxiv.org/abs/2504.04704
struct LagKVPress : ScorerPress<LagKVPress> {
  static constexpr std::string_view name = "lagkv";
  static constexpr std::string_view summary = "keeps what stands out against the following block";
  int64_t n_sink = 4;
  int64_t lag_size = 128;
  bool cross_scoring = false;

  static void options(auto& self, auto&& option) {
    option("n_sink", self.n_sink, "leading tokens that always stay", Range::at_least(0));
    option("lag_size", self.lag_size, "tokens in a block; the last whole block and the rest always stay",
           Range::at_least(1));
    option("cross_scoring", self.cross_scoring, "let blocks compete, instead of keeping the same share of each");
  }

  Pins pins(const Extent& extent) const override {
    return {.sinks = n_sink, .recent = std::max<int64_t>(0, extent.entries - n_sink - scored(extent.entries))};
  }

  at::Tensor score(const LayerView& view) const override {
    const int64_t count = scored(view.entries());
    if (count == 0) return at::zeros({view.heads(), view.entries()}, view.options());
    const int64_t size = lag(view.entries());
    const auto contrast = [&](const at::Tensor& states) {
      const at::Tensor blocks = states.unflatten(1, {-1, size});
      const auto [low, high] = blocks.slice(1, 1).aminmax(2, /*keepdim=*/true);
      // A channel that is constant in the next block says nothing, and must not divide by zero.
      const at::Tensor scaled = (blocks.slice(1, 0, -1) - low) / (high - low).masked_fill_(high == low, INFINITY);
      return scaled.std(-1).softmax(-1);
    };
    // Some blocks at a time, each run with the block after it, so that the cache is not copied whole.
    const int64_t run_length = size * std::max<int64_t>(1, 4096 / size);
    std::vector<at::Tensor> runs;
    for (int64_t first = 0; first < count; first += run_length) {
      const LayerView run = view.slice(n_sink + first, n_sink + std::min(count, first + run_length) + size, 0);
      runs.push_back((contrast(run.keys()) + contrast(run.values())) / 2);
    }
    at::Tensor scores = at::cat(runs, 1);                            // [heads, blocks, lag]
    if (!cross_scoring) scores = ranks(scores) / size + 0 * scores;  // NaN stays NaN.
    return at::constant_pad_nd(scores.flatten(1), {n_sink, view.entries() - n_sink - count});
  }

 private:
  /// It shrinks so that two blocks fit.
  int64_t lag(int64_t entries) const { return std::min(lag_size, (entries - n_sink) / 2); }

  int64_t scored(int64_t entries) const {
    return lag(entries) < 1 ? 0 : ((entries - n_sink) / lag(entries) - 1) * lag(entries);
  }
};

}  // namespace kvpress
