#pragma once

#include <kvpress/presses/adakv.hpp>

namespace kvpress {

// CriticalKV: part of the budget goes by the scorer alone, the rest by its score times the size of the entry's effect
// on the layer's output. https://arxiv.org/abs/2502.03805

namespace detail {

/// [heads, group, entries]: the `order`-norm of each value after the output projection.
inline at::Tensor projected_norms(const LayerView& view, int order) {
  const at::Tensor projection = view.output_projection();
  const at::Tensor values = view.values().unsqueeze(1);
  // Made beforehand: small results that were kept between the large products would stop the heap from reusing those.
  at::Tensor norms = at::empty({view.heads(), view.shape().group_size(), view.entries()}, view.options());
  constexpr int64_t tile = 256;
  for (int64_t first = 0; first < view.entries(); first += tile) {
    norms.slice(2, first, first + tile)
        .copy_(at::matmul(values.slice(2, first, first + tile), projection).norm(order, -1));
  }
  return norms;
}

inline at::Tensor two_stage_scores(const LayerView& view, const at::Tensor& scores, Pins pins, int64_t first_stage,
                                   double epsilon) {
  return ((scores + epsilon) * projected_norms(view, 1).mean(1))
      .masked_fill_(view.best(scores, pins, first_stage), INFINITY);
}

}  // namespace detail

struct CriticalKVPress : Press<CriticalKVPress, detail::ScorerWrapper<Scorer>> {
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
    return detail::two_stage_scores(view, view.score(*press), view.pins(*press),
                                    detail::share_or_one(view.kept(), first_stage_ratio), epsilon);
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
      scores[head] = detail::two_stage_scores(layer.view(head), scores[head].unsqueeze(0), {quota.first, quota.last},
                                              first_stage, epsilon)[0];
      quota.best = count - quota.first - quota.last;
    }
    return {at::cat(scores), selection.quotas, 0, name};
  }
};

}  // namespace kvpress
