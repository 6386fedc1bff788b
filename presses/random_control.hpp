#pragma once

#include <kvpress/presses/random.hpp>

namespace kvpress {

/// The control for presses that act while decoding. Keeping the prompt and the newest tokens gives much of what a
/// scorer seems to give, so a scorer shows its worth only by beating this.
struct RandomControlPress : Press<RandomControlPress, RandomPress> {
  static constexpr std::string_view name = "random_control";
  static constexpr std::string_view summary = "keeps the prompt and the newest tokens, and the rest at random";
  int64_t window_size = 64;
  int64_t n_sink = 4;

  static void options(auto& self, auto&& option) {
    RandomPress::options(self, option);
    option("window_size", self.window_size, "recent tokens that always stay", Range::at_least(0));
    option("n_sink", self.n_sink, "leading tokens that stay even if the prompt does not fit", Range::at_least(0));
  }

  Pins pins(const Extent& /*extent*/) const override { return {.sinks = n_sink, .recent = window_size}; }

  /// The prompt is all up to the last token that was not generated.
  void observe(Layer& layer) const override {
    if (layer.phase() == Phase::generated) return;
    layer.state().counter(prompt_end) = layer.next_position();
    layer.state().counter(prompt_entries) = layer.length(0);
  }

  Selection select(const Layer& layer, Budget wanted) const override {
    Selection selection = RandomPress::select(layer, wanted);
    if (layer.phase() == Phase::context) return selection;
    Layer own = layer;
    PressState& state = own.state();
    const int64_t window = std::min(window_size, layer.next_position() - state.counter(prompt_end));
    if (state.counter(prompt_entries) + window > layer.kept(wanted, 0))
      layer.warn("the prompt and the window of random_control exceed its budget, so it evicts from the prompt too");
    selection.scores = selection.scores + (layer.positions() < state.counter(prompt_end));
    return selection;
  }

 private:
  static constexpr const char* prompt_end = "prompt end";
  static constexpr const char* prompt_entries = "prompt entries";
};

}  // namespace kvpress
