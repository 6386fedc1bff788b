#pragma once

#include <kvpress/press/scorer_press.hpp>

namespace kvpress {

/// The mean attention that an entry got from the queries that could see it, much as in H2O.
/// https://arxiv.org/abs/2306.14048
struct ObservedAttentionPress : ScorerPress<ObservedAttentionPress> {
  static constexpr std::string_view name = "observed_attention";
  static constexpr std::string_view summary = "keeps what got the most attention on average";

  Needs needs() const override { return {.queries = Needs::all}; }

  at::Tensor score(const LayerView& view) const override {
    const at::Tensor observers = (view.query_positions()[-1] + 1 - view.positions()).clamp(1, view.query_count());
    return view.received_attention().mean(1) / observers;
  }
};

}  // namespace kvpress
