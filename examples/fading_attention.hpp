#pragma once

#include <kvpress/press/scorer_press.hpp>

// Keeps what has received the most attention lately.
struct FadingAttentionPress : kvpress::ScorerPress<FadingAttentionPress> {
  static constexpr std::string_view name = "fading_attention";
  double half_life = 64;

  static void options(auto& self, auto&& option) {
    option("half_life", self.half_life, "tokens until past attention counts half", kvpress::Range::above(0));
  }

  kvpress::Needs needs() const override { return {.tally = true}; }
  kvpress::Pins pins(const kvpress::Extent& /*extent*/) const override { return {.recent = 8}; }

  at::Tensor update(const kvpress::LayerView& view) const override {  // [heads, entries]
    const double fading = std::exp2(-static_cast<double>(view.query_count()) / half_life);
    return fading * view.tally() + view.received_attention().mean(1);
  }

  at::Tensor score(const kvpress::LayerView& view) const override { return view.tally(); }
};
