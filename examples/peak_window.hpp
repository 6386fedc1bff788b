#pragma once

#include <kvpress/press/scorer_press.hpp>

// Keeps what any of the last tokens has looked at closely.
struct PeakWindowPress : kvpress::ScorerPress<PeakWindowPress> {
  static constexpr std::string_view name = "peak_window";
  int64_t window = 16;

  static void options(auto& self, auto&& option) {
    option("window", self.window, "recent tokens whose attention counts", kvpress::Range::at_least(1));
  }

  kvpress::Needs needs() const override { return {.queries = window}; }
  kvpress::Pins pins(const kvpress::Extent& extent) const override { return {.sinks = 4, .recent = extent.queries}; }

  at::Tensor score(const kvpress::LayerView& view) const override {
    return view.peak_attention().amax(1);  // From [heads, group, entries]
  }
};
