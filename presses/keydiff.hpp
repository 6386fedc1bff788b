#pragma once

#include <kvpress/press/scorer_press.hpp>

namespace kvpress {

/// KeyDiff: keys that point away from the average key are the distinctive ones. https://arxiv.org/abs/2504.15364
struct KeyDiffPress : ScorerPress<KeyDiffPress> {
  static constexpr std::string_view name = "keydiff";
  static constexpr std::string_view summary = "keeps the keys least like the average key";

  at::Tensor score(const LayerView& view) const override {
    at::Tensor keys;
    at::Tensor inverse_norms;  // [heads, entries, 1]
    const auto read = [&](const LayerView& block) {
      keys = block.keys();
      inverse_norms = keys.norm(2, -1, /*keepdim=*/true).clamp_min_(1e-12).reciprocal_();
    };
    const at::Tensor block_sums = view.in_blocks([&](const LayerView& block) {
      read(block);
      return at::bmm(inverse_norms.transpose(1, 2), keys).transpose(1, 2);
    });
    const at::Tensor anchor = block_sums.sum(2, /*keepdim=*/true);  // [heads, dim, 1]
    const at::Tensor away = anchor / -anchor.norm(2, 1, /*keepdim=*/true).clamp_min(1e-12);
    return view.in_blocks([&](const LayerView& block) {
      if (block.entries() < view.entries()) read(block);  // A single block is still on hand.
      return (at::bmm(keys, away) * inverse_norms).squeeze(2);
    });
  }
};

}  // namespace kvpress
