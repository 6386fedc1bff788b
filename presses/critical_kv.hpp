#pragma once

#include <kvpress/press/score_terms.hpp>
#include <kvpress/presses/adakv.hpp>

namespace kvpress {

// CriticalKV: part of the budget goes by the scorer alone, the rest by its score times the size of the entry's effect
// on the layer's output. https://arxiv.org/abs/2502.03805

struct CriticalKVPress : Press<CriticalKVPress, ScorerWrapper<Scorer>> {
  static constexpr std::string_view name = "critical_kv";
  static constexpr std::string_view summary = "weighs a scorer by each value's effect on the output";
  double epsilon = 1e-4;
  double first_stage_ratio = 0.5;

  explicit CriticalKVPress(AnyScorer scorer = {}) { press = std::move(scorer); }

  static void stage_options(auto& self, auto&& option) {
    option("epsilon", self.epsilon, "added to the scores before they are weighed", Range{0, 1e6});
    option("first_stage_ratio", self.first_stage_ratio, "the share of the budget that goes by the scorer alone",
           Range::fraction());
  }

  static void options(auto& self, auto&& option) {
    option("press", self.press, "the scorer");
    stage_options(self, option);
  }

  Needs needs() const override {
    Needs own{.output_projection = true};
    own.include(press->needs());
    return own;
  }

  Pins pins(const Extent& extent) const override { return press->pins(extent); }

  at::Tensor score(const LayerView& view) const override {
    return two_stage_scores(view, view.score(*press), view.pins(*press), share_or_one(view.kept(), first_stage_ratio),
                            epsilon);
  }

  /// [heads, entries], and infinite for the pins and the best `scores`: `first_stage` in each head.
  static at::Tensor two_stage_scores(const LayerView& view, const at::Tensor& scores, Pins pins, int64_t first_stage,
                                     double epsilon) {
    return ((scores + epsilon) * scoring::projected_norms(view, 1).mean(1))
        .masked_fill_(view.best(scores, pins, first_stage), INFINITY);
  }
};

/// AdaKV decides how many entries each head keeps, and CriticalKV which.
struct CriticalAdaKVPress : Press<CriticalAdaKVPress, AdaKVPress> {
  static constexpr std::string_view name = "critical_adakv";
  static constexpr std::string_view summary = "critical_kv with adakv's budget for each head";
  double epsilon = 1e-4;
  double first_stage_ratio = 0.5;

  explicit CriticalAdaKVPress(AnyScorer scorer = SnapKVPress()) { press = std::move(scorer); }

  static void options(auto& self, auto&& option) {
    AdaKVPress::options(self, option);
    CriticalKVPress::stage_options(self, option);
  }

  Needs needs() const override {
    Needs own{.output_projection = true};
    own.include(press->needs());
    return own;
  }

  Selection select(const Layer& layer, Budget wanted) const override {
    Selection selection = AdaKVPress::select(layer, wanted);
    const std::vector<at::Tensor> chosen = scoring::unpack(layer, scoring::mask(layer, selection));
    std::vector<at::Tensor> scores = scoring::unpack(layer, selection.scores);
    for (int64_t head = 0; head < layer.heads(); ++head) {
      ops::Quota& quota = selection.quotas[head];
      const auto count = chosen[head].sum().item<int64_t>();
      if (count == 0) continue;
      const int64_t first_stage = std::max(floor_share(count, first_stage_ratio), quota.total());
      scores[head] = CriticalKVPress::two_stage_scores(layer.view(head), scores[head].unsqueeze(0),
                                                       {quota.first, quota.last}, first_stage, epsilon)[0];
      quota.best = count - quota.first - quota.last;
    }
    return {at::cat(scores), selection.quotas, 0, name};
  }
};

}  // namespace kvpress
