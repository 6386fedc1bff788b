#pragma once

#include <kvpress/press/scorer_press.hpp>

struct FadingValuePress : kvpress::ScorerPress<FadingValuePress> {
  static constexpr std::string_view name = "fading_value";
  double half_life = 512;

  static void options(auto& self, auto&& option) {
    option("half_life", self.half_life, "tokens until a score halves", kvpress::Range::above(0));
  }

  at::Tensor score(const kvpress::LayerView& view) const override {  // [heads, entries]
    const auto age = view.next_position() - view.positions();
    return view.value_norms() * at::exp2(-age / half_life);
  }
};
