#pragma once

#include <kvpress/press/batch.hpp>
#include <kvpress/press/scorer_press.hpp>

namespace kvpress {

/// Judges each generated token once and never touches an older entry, so the cache only ever grows at its end. It
/// leaves the context and the question whole: its results on a prefill benchmark mean nothing.
/// https://github.com/NVIDIA/kvpress/pull/258
struct FilteringPress : Press<FilteringPress>, BatchedPress {
  static constexpr std::string_view name = "filtering";
  static constexpr std::string_view summary = "drops a generated token from each head where it ranks too low";
  AnyScorer base_press;
  double target_compression_ratio = 0.5;

  explicit FilteringPress(AnyScorer scorer = {}) : base_press(std::move(scorer)) {}

  static void options(auto& self, auto&& option) {
    option("base_press", self.base_press, "the scorer");
    option("target_compression_ratio", self.target_compression_ratio, "the fraction of all tokens to remove",
           Range::ratio());
  }

  void validate() const override { base_press->require_judges_newest(press_name()); }
  Schedule schedule() const override { return {.context = false, .decoding = true}; }
  std::optional<Budget> target() const override { return Budget::ratio(target_compression_ratio); }
  void set_budget(Budget wanted) override { target_compression_ratio = ratio_of(wanted); }

  void observe(Layer& layer) const override {
    base_press->observe(layer);
    if (base_press->needs().entrywise && !base_press->stores_scores()) scoring::store_scores(layer, *base_press);
  }

  void after_attention(Layer& layer) const override {
    if (layer.phase() != Phase::generated) return;
    if (layer.tokens() != 1) refuse("generated tokens must be fed one at a time");
    const at::Tensor standing = -deciding_ranks(scoring::rank_of_newest(layer, *base_press)).unsqueeze(1);
    editing::evict_below(layer, standing, least_standing(layer), 1, base_press->press_name());
  }

  const BatchedPress* batched() const override {
    return is_exactly<FilteringPress>() && base_press->scores_any_sequence() ? this : nullptr;
  }

 protected:
  /// `ranks` is [heads], or for a press that is batched(), also [sequences, heads].
  virtual at::Tensor deciding_ranks(const at::Tensor& ranks) const { return ranks; }

 private:
  /// A token's standing is minus its rank. It goes if as many entries as may stay, or more, are above it.
  double least_standing(const Layer& layer) const {
    return 0.5 - static_cast<double>(floor_share(scoring::basis(layer, 0), 1 - target_compression_ratio));
  }

  Scoring batch_scoring() const override { return {&*base_press, /*is_stored=*/true}; }
  bool joins_batch(Layer& layer) const override { return batching::can_evict_together(layer, 1); }

  void act_on_batch(std::span<Layer> layers, const at::Tensor& /*entering*/) const override {
    std::vector<batching::Judgement> judgements;
    for (Layer& layer : layers) judgements.push_back({&layer, 1, least_standing(layer)});
    batching::evict_together(judgements, -deciding_ranks(batching::rank_newest_together(layers, *base_press)),
                             base_press->press_name());
  }
};

/// The same decision for all heads: a token stays if at least half of them would keep it.
struct UniformFilteringPress : Press<UniformFilteringPress, FilteringPress> {
  static constexpr std::string_view name = "uniform_filtering";
  static constexpr std::string_view summary = "drops a generated token from all heads if most would drop it";

  explicit UniformFilteringPress(AnyScorer scorer = {}) { base_press = std::move(scorer); }

  const BatchedPress* batched() const override {
    return is_exactly<UniformFilteringPress>() && base_press->scores_any_sequence() ? this : nullptr;
  }

 protected:
  at::Tensor deciding_ranks(const at::Tensor& ranks) const override {
    // The lower of two middles, and NaN if any rank is.
    return std::get<0>(ranks.median(-1, /*keepdim=*/true)).expand_as(ranks);
  }
};

}  // namespace kvpress
