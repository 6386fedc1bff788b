#pragma once

#include <kvpress/press/scorer_press.hpp>

namespace kvpress {

/// H2O: each entry carries the sum of all the attention that it has received, through every compression.
/// https://arxiv.org/abs/2306.14048
struct H2OPress : ScorerPress<H2OPress> {
  static constexpr std::string_view name = "h2o";
  static constexpr std::string_view summary = "keeps the newest entries, and those with the most attention so far";
  double recent_ratio = 0.5;

  static void options(auto& self, auto&& option) {
    option("recent_ratio", self.recent_ratio, "the share of the budget that goes to the newest entries",
           Range::ratio());
  }

  Needs needs() const override { return {.tally = true}; }
  Pins pins(const Extent& extent) const override { return {.recent = floor_share(extent.kept, recent_ratio)}; }

  at::Tensor update(const LayerView& view) const override { return view.tally() + view.received_attention().mean(1); }
  at::Tensor score(const LayerView& view) const override { return view.tally(); }
};

}  // namespace kvpress
