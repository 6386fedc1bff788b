#pragma once

#include <kvpress/press/scorer_press.hpp>

namespace kvpress {

/// StreamingLLM. https://arxiv.org/abs/2309.17453
struct StreamingLLMPress : ScorerPress<StreamingLLMPress> {
  static constexpr std::string_view name = "streaming_llm";
  static constexpr std::string_view summary = "keeps the first and the most recent tokens";
  int64_t n_sink = 4;

  static void options(auto& self, auto&& option) {
    option("n_sink", self.n_sink, "leading tokens that always stay", Range::at_least(0));
  }

  Pins pins(const Extent& extent) const override { return {.sinks = n_sink, .recent = extent.kept}; }

  at::Tensor score(const LayerView& view) const override { return view.positions(); }
};

}  // namespace kvpress
