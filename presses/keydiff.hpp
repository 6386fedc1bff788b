#pragma once

#include <kvpress/press/scorer_press.hpp>

namespace kvpress {

/// KeyDiff: keys that point away from the average key are the distinctive ones. https://arxiv.org/abs/2504.15364
struct KeyDiffPress : ScorerPress<KeyDiffPress> {
  static constexpr std::string_view name = "keydiff";
  static constexpr std::string_view summary = "keeps the keys least like the average key";

  at::Tensor score(const LayerView& view) const override {
    const at::Tensor keys = view.keys();
    const at::Tensor inverse_norms = keys.norm(2, -1, /*keepdim=*/true).clamp_min_(1e-12).reciprocal_();
    const at::Tensor anchor = at::bmm(inverse_norms.transpose(1, 2), keys).transpose(1, 2);  // [heads, dim, 1]
    return (at::bmm(keys, anchor / -anchor.norm(2, 1, /*keepdim=*/true).clamp_min(1e-12)) * inverse_norms).squeeze(2);
  }
};

}  // namespace kvpress
