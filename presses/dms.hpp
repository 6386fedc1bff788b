#pragma once

#include <kvpress/press/batch.hpp>
#include <kvpress/press/scorer_press.hpp>

namespace kvpress {

/// Dynamic Memory Sparsification: a token is scored once, as it enters, and evicted as it leaves the window if its
/// score is under the threshold. The ratio follows from the text; CacheStats reports it.
/// https://arxiv.org/abs/2506.05345
struct DMSPress : Press<DMSPress>, BatchedPress {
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
    if (press->pins_every_entry()) refuse(std::string(press->press_name()) + " pins every entry");
    if (decoding) press->require_judges_newest(name);
  }

  Schedule schedule() const override { return {.decoding = decoding, .revisits = true}; }

  void after_attention(Layer& layer) const override {
    PressState& state = layer.state();
    const std::string own = state_name(layer);
    const at::Tensor scores = with_waiting(layer, own, scoring::score_entering(layer, *press).t());
    const int64_t leaving = std::max<int64_t>(0, scores.size(0) - sliding_window_size);
    state.set(own, layer.tokens() > 1 ? scores.slice(0, leaving).clone() : scores.slice(0, leaving));
    state.counter(own) = layer.next_position();
    if (leaving == 0) return;
    const int64_t first = layer.next_position() - scores.size(0);
    editing::evict_tokens_below(layer, scores.slice(0, 0, leaving).t(), *threshold, first, press->press_name());
  }

  const BatchedPress* batched() const override {
    return is_exactly<DMSPress>() && press->scores_any_sequence() ? this : nullptr;
  }

 private:
  Scoring batch_scoring() const override { return {&*press, press->stores_scores()}; }

  bool joins_batch(Layer& layer) const override {
    const std::string own = state_name(layer);
    const at::Tensor waiting = layer.state().tensor(own);
    return waiting.defined() && layer.state().counter(own) == layer.next_position() - 1 &&
           waiting.size(0) <= sliding_window_size &&
           batching::can_evict_together(layer, waiting.size(0) == sliding_window_size ? sliding_window_size + 1 : 1);
  }

  void act_on_batch(std::span<Layer> layers, const at::Tensor& entering) const override {
    const std::string own = state_name(layers[0]);
    std::vector<at::Tensor> pieces;
    std::vector<int64_t> counts;
    for (int64_t i = 0; i < std::ssize(layers); ++i) {
      pieces.push_back(layers[i].state().tensor(own));
      counts.push_back(pieces.back().size(0) + 1);
      pieces.push_back(entering.narrow(0, i, 1));
    }
    std::vector<at::Tensor> scores = at::cat(pieces).split_with_sizes(counts);
    std::vector<batching::Judgement> judgements;
    std::vector<at::Tensor> leaving;
    for (size_t i = 0; i < layers.size(); ++i) {
      if (counts[i] <= sliding_window_size) continue;
      judgements.push_back({&layers[i], counts[i], *threshold});
      leaving.push_back(scores[i].slice(0, 0, 1));
      scores[i] = scores[i].slice(0, 1);
    }
    const std::vector<at::Tensor> waiting = batching::copy_together(scores);
    for (size_t i = 0; i < layers.size(); ++i) {
      layers[i].state().set(own, waiting[i]);
      layers[i].state().counter(own) = layers[i].next_position();
    }
    if (!leaving.empty()) batching::evict_together(judgements, at::cat(leaving), press->press_name());
  }

  /// Of the waiting scores, and of the count of tokens that they reach up to. Several of these presses may be combined,
  /// so it is the first that no other has used in this step.
  std::string state_name(Layer& layer) const {
    std::string own = "dms " + press.spec();
    while (layer.state().counter(own) == layer.next_position()) own += '+';
    return own;
  }

  /// [tokens, heads]: the scores of all tokens from the oldest that is still in the window.
  static at::Tensor with_waiting(Layer& layer, const std::string& own, const at::Tensor& entering) {
    PressState& state = layer.state();
    const at::Tensor waiting = state.tensor(own);
    if (!waiting.defined()) {
      const at::Tensor saved = state.tensor("window_scores");  // Their name in caches saved before kvpress 0.3
      state.erase("window_scores");
      return saved.defined() ? at::cat({saved, entering}) : entering;
    }
    // Tokens that were fed in a phase in which this press does not act have no score, and stay.
    const int64_t unscored = layer.next_position() - layer.tokens() - state.counter(own);
    if (unscored == 0) return at::cat({waiting, entering});
    return at::cat({waiting, at::full({unscored, layer.heads()}, INFINITY, entering.options()), entering});
  }
};

}  // namespace kvpress
