#pragma once

#include <kvpress/presses/snapkv.hpp>

namespace kvpress {

/// Ada-KV: a layer's heads share its budget, so each keeps a different number. https://arxiv.org/abs/2407.11550
struct AdaKVPress : Press<AdaKVPress, ScorerWrapper<Selector>> {
  static constexpr std::string_view name = "adakv";
  static constexpr std::string_view summary = "lets a layer's heads compete for its budget";
  double alpha_safeguard = 0.2;

  explicit AdaKVPress(AnyScorer scorer = SnapKVPress()) { press = std::move(scorer); }

  static void options(auto& self, auto&& option) {
    option("press", self.press, "the scorer");
    option("alpha_safeguard", self.alpha_safeguard, "the share of the mean budget that each head is sure of",
           Range::fraction());
  }

  Selection select(const Layer& layer, Budget wanted) const override {
    Selection selection = press->select(layer, wanted);
    int64_t allowed = 0;
    int64_t entries = 0;
    int64_t assured = 0;
    for (int64_t head = 0; head < layer.heads(); ++head) {
      ops::Quota& quota = selection.quotas[head];
      const int64_t kept = layer.kept(wanted, head);
      const int64_t safe = share_or_one(kept, alpha_safeguard);
      quota.best = std::clamp<int64_t>(safe - quota.first - quota.last, 0, quota.best);
      allowed += kept;
      entries += layer.length(head);
      assured += quota.total();
    }
    selection.shared = std::min(allowed, entries) - assured;
    return selection;
  }
};

}  // namespace kvpress
