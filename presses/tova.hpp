#pragma once

#include <kvpress/press/scorer_press.hpp>

namespace kvpress {

/// TOVA: token omission via attention. https://arxiv.org/abs/2401.06104
struct TOVAPress : ScorerPress<TOVAPress> {
  static constexpr std::string_view name = "tova";
  static constexpr std::string_view summary = "keeps what the last token attends to, the same in all heads";

  Needs needs() const override { return {.queries = 1, .same_for_all_heads = true}; }
  Pins pins(const Extent& /*extent*/) const override { return {.recent = 1}; }

  at::Tensor score(const LayerView& view) const override { return view.received_attention().mean(1); }
};

}  // namespace kvpress
