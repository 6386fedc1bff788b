#pragma once

#include <kvpress/press/scorer_press.hpp>

namespace kvpress {

/// Closes the gaps that eviction leaves in the positions, as StreamingLLM's paper does. The survivors move up to the
/// next position, so it suits heads of unequal length, and their token indices stay. https://arxiv.org/abs/2309.17453
struct KeyRerotationPress : Press<KeyRerotationPress, BudgetedPress> {
  static constexpr std::string_view name = "key_rerotation";
  static constexpr std::string_view summary = "re-rotates the survivors' keys to consecutive positions";
  AnySelector press;

  explicit KeyRerotationPress(AnySelector inner = {}) : press(std::move(inner)) {}

  static void options(auto& self, auto&& option) { option("press", self.press, "the press that chooses what stays"); }

  Schedule schedule() const override { return {.closes_gaps = true}; }

  void compress(Layer& layer, Budget wanted) const override {
    if (!layer.exceeds(press->layer_budget(layer, wanted))) return;
    press->compress(layer, wanted);
    editing::renumber(layer);
  }
};

}  // namespace kvpress
