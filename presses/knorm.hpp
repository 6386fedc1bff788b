#pragma once

#include <kvpress/press/scorer_press.hpp>

namespace kvpress {

/// Keys with a low norm tend to draw the most attention. https://arxiv.org/abs/2406.11430
struct KnormPress : ScorerPress<KnormPress> {
  static constexpr std::string_view name = "knorm";
  static constexpr std::string_view summary = "keeps the keys with the lowest norm";

  Needs needs() const override { return {.entrywise = true}; }
  bool scores_any_sequence() const override { return is_exactly<KnormPress>(); }

  at::Tensor score(const LayerView& view) const override { return -view.key_norms(); }
};

}  // namespace kvpress
