#pragma once

#include <kvpress/press/scorer_press.hpp>

namespace kvpress {

/// Dynamic Memory Sparsification: a token is scored once, as it enters, and evicted as it leaves the window if its
/// score is under the threshold. The ratio follows from the text; CacheStats reports it.
/// https://arxiv.org/abs/2506.05345
struct DMSPress : Press<DMSPress> {
  static constexpr std::string_view name = "dms";
  static constexpr std::string_view summary = "evicts what scores under a threshold as it leaves a window";
  AnyScorer press;
  std::optional<double> threshold;
  int64_t sliding_window_size = 128;
  bool decoding = false;

  explicit DMSPress(AnyScorer scorer = {}, std::optional<double> limit = {})
      : press(std::move(scorer)), threshold(limit) {}

  static void options(auto& self, auto&& option) {
    option("press", self.press, "the scorer");
    option("threshold", self.threshold, "the lowest score that stays; required");
    option("sliding_window_size", self.sliding_window_size, "recent tokens that always stay", Range::at_least(0));
    option("decoding", self.decoding, "go on evicting after the context");
  }

  void validate() const override {
    if (!threshold) refuse("it needs a threshold, as in dms(kvzap, threshold=-4)");
    if (press->pins({1 << 20, 1, 1 << 20}).recent >= 1 << 20)
      refuse(std::string(press->press_name()) + " pins every entry");
    if (decoding) press->require_judges_newest(name);
  }

  Schedule schedule() const override { return {.decoding = decoding}; }

  void after_attention(Layer& layer) const override {
    // [tokens, heads], for the tokens still in the window. Those are the last entries of every head.
    const at::Tensor earlier = layer.state().tensor("window_scores");
    const at::Tensor entering = layer.score_entering(*press).t();
    const at::Tensor scores = earlier.defined() ? at::cat({earlier, entering}) : entering;
    const int64_t leaving = std::max<int64_t>(0, scores.size(0) - sliding_window_size);
    layer.state().set("window_scores",
                      layer.tokens() > 1 ? scores.slice(0, leaving).clone() : scores.slice(0, leaving));
    if (leaving > 0)
      layer.evict_below(scores.slice(0, 0, leaving).t(), *threshold, scores.size(0), press->press_name());
  }
};

}  // namespace kvpress
