#pragma once

#include <kvpress/press/scorer_press.hpp>

namespace kvpress {

/// Takes the context in blocks, and after each keeps the best of the survivors and the block, as KeyDiff's paper does.
/// It only simulates that order; a prefill chunk really bounds the memory. https://arxiv.org/abs/2504.15364
struct BlockPress : Press<BlockPress, ScorerWrapper<Selector>> {
  static constexpr std::string_view name = "block";
  static constexpr std::string_view summary = "applies a scorer again and again, a block at a time";
  int64_t block_size = 128;

  explicit BlockPress(AnyScorer scorer = {}) { press = std::move(scorer); }

  static void options(auto& self, auto&& option) {
    option("press", self.press, "the scorer");
    option("block_size", self.block_size, "entries that join in each round", Range::at_least(1));
  }

  void validate() const override {
    if (press->needs().every_token) refuse(std::string(press->press_name()) + " needs an unbroken run of tokens");
  }

  Needs needs() const override { return BasePress::needs().for_slices(); }

  Selection select(const Layer& layer, Budget wanted) const override {
    const auto mask_of = [&](const LayerView& view) {
      const at::Tensor all = at::arange(view.entries(), view.options().dtype(at::kLong)).expand({view.heads(), -1});
      at::Tensor survivors = all.narrow(1, 0, view.kept());
      for (int64_t first = view.kept(); first < view.entries(); first += block_size) {
        const int64_t end = std::min(view.entries(), first + block_size);
        const at::Tensor candidates = at::cat({survivors, all.slice(1, first, end)}, 1);
        const LayerView round = view.slice(0, end, view.kept()).subset(candidates, view.kept());
        const Pins pins = round.pins(*press);
        scoring::check_pins(layer, *press, pins, view.kept());
        survivors =
            candidates.masked_select(round.best(round.score(*press), pins, view.kept())).view({view.heads(), -1});
      }
      return at::zeros(all.sizes(), view.options()).scatter_(1, survivors, 1);
    };
    return scoring::selection_of(layer, scoring::pack(layer, mask_of, wanted), wanted, name);
  }
};

}  // namespace kvpress
