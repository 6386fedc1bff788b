#pragma once

#include <kvpress/press/scorer_press.hpp>

namespace kvpress {

/// The baseline that every other press should beat.
struct RandomPress : ScorerPress<RandomPress> {
  static constexpr std::string_view name = "random";
  static constexpr std::string_view summary = "keeps entries at random";
  std::optional<int64_t> seed;

  static void options(auto& self, auto&& option) { option("seed", self.seed, "mixed with the session's seed"); }

  at::Tensor score(const LayerView& view) const override {
    return at::rand({view.heads(), view.entries()}, view.generator(seed.value_or(0)), at::kFloat);
  }
};

}  // namespace kvpress
