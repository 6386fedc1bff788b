#pragma once

#include <kvpress/press/batch.hpp>
#include <kvpress/press/scorer_press.hpp>

namespace kvpress {

/// Compresses at intervals while the question and the answer are fed. The whole question is one step, and so is each
/// generated token. The context is no step.
struct DecodingPress : Press<DecodingPress>, BatchedPress {
  static constexpr std::string_view name = "decoding";
  static constexpr std::string_view summary = "cuts the cache back to a fixed size while generating";
  AnyBudgeted base_press;
  int64_t compression_interval = 512;
  int64_t target_size = 2048;
  int64_t hidden_states_buffer_size = 256;

  explicit DecodingPress(AnyBudgeted base = {}) : base_press(std::move(base)) {}

  static void shared_options(auto& self, auto&& option) {
    option("base_press", self.base_press, "the press that chooses what stays");
    option("compression_interval", self.compression_interval, "steps between compressions", Range::at_least(1));
    option("hidden_states_buffer_size", self.hidden_states_buffer_size,
           "earlier tokens whose queries the base press may see", Range::at_least(0));
  }

  static void options(auto& self, auto&& option) {
    shared_options(self, option);
    option("target_size", self.target_size, "entries per head after a compression", Range::at_least(1));
  }

  void validate() const override {
    const bool works_by_layer =
        !base_press->schedule().whole_context || dynamic_cast<const Scorer*>(base_press.get()) != nullptr;
    if (!works_by_layer || base_press->schedule().question || needs().every_token) {
      refuse(std::string(base_press->press_name()) + " needs a whole context, which does not exist while decoding");
    }
  }

  Schedule schedule() const override { return {.context = false, .decoding = true, .interval = compression_interval}; }
  std::optional<Budget> target() const override { return Budget::count(target_size); }

  void set_budget(Budget wanted) override {
    if (!wanted.as_count())
      throw TakesNoBudget(std::string(press_name()) +
                          " takes a budget, not a ratio; compression_ratio_decoding takes a ratio");
    target_size = *wanted.as_count();
  }

  void after_attention(Layer& layer) const override {
    PressState& state = layer.state();
    const bool compresses = is_due(layer);
    ++state.counter("steps");
    if (!compresses) return remember(layer);

    Layer with_buffer = scoring::with_earlier(layer, state.tensor("queries"), state.tensor("hidden_states"));
    shrink(with_buffer, *target());
    state.counter("steps") = 0;
    state.erase("queries");
    state.erase("hidden_states");
  }

  const BatchedPress* batched() const override { return is_exactly<DecodingPress>() ? this : nullptr; }

 protected:
  virtual void shrink(Layer& layer, Budget wanted) const { base_press->compress(layer, wanted); }

 private:
  bool is_due(Layer& layer) const {
    const Budget wanted = *target();
    const int64_t size = wanted.as_count().value_or(layer.kept(wanted, 0));
    return layer.state().counter("steps") + 1 >= compression_interval || layer.tokens() >= size;
  }

  Scoring batch_scoring() const override {
    const auto* const scorer = dynamic_cast<const Scorer*>(base_press.get());
    if (scorer == nullptr || !scorer->scores_any_sequence() || !scorer->stores_scores()) return {};
    return {scorer, /*is_stored=*/true};
  }

  bool joins_batch(Layer& layer) const override { return !is_due(layer); }

  void act_on_batch(std::span<Layer> layers, const at::Tensor& /*entering*/) const override {
    const Needs wanted = needs();
    for (Layer& layer : layers) ++layer.state().counter("steps");
    batching::push_together(layers, "queries", &Activations::queries,
                            std::min(wanted.queries, hidden_states_buffer_size));
    batching::push_together(layers, "hidden_states", &Activations::hidden_states,
                            std::min(wanted.hidden_states, hidden_states_buffer_size));
  }

  void remember(Layer& layer) const {
    const Needs wanted = needs();
    const Activations& now = layer.activations();
    layer.state().push("queries", now.queries, std::min(wanted.queries, hidden_states_buffer_size));
    layer.state().push("hidden_states", now.hidden_states, std::min(wanted.hidden_states, hidden_states_buffer_size));
  }
};

/// The same, with a target that is a share of the tokens seen.
struct CompressionRatioDecodingPress : Press<CompressionRatioDecodingPress, DecodingPress> {
  static constexpr std::string_view name = "compression_ratio_decoding";
  static constexpr std::string_view summary = "cuts the cache back to a share of the tokens seen while generating";
  double target_compression_ratio = 0.5;

  explicit CompressionRatioDecodingPress(AnyBudgeted base = {}) { base_press = std::move(base); }

  static void options(auto& self, auto&& option) {
    shared_options(self, option);
    option("target_compression_ratio", self.target_compression_ratio, "the fraction of all tokens to remove",
           Range::ratio());
  }

  std::optional<Budget> target() const override { return Budget::ratio(target_compression_ratio); }
  void set_budget(Budget wanted) override { target_compression_ratio = ratio_of(wanted); }

  const BatchedPress* batched() const override { return is_exactly<CompressionRatioDecodingPress>() ? this : nullptr; }
};

}  // namespace kvpress
