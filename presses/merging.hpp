#pragma once

#include <kvpress/press/scorer_press.hpp>

namespace kvpress {

/// Folds each evicted value into the survivor with the most similar key, after ToMe and D2O.
/// https://arxiv.org/abs/2210.09461, https://arxiv.org/abs/2406.13035
struct MergingPress : Press<MergingPress, BudgetedPress> {
  static constexpr std::string_view name = "merging";
  static constexpr std::string_view summary = "folds evicted values into the most similar survivors";
  AnySelector press;
  double similarity_threshold = 0;
  double merge_fraction = 1;

  explicit MergingPress(AnySelector inner = {}) : press(std::move(inner)) {}

  static void options(auto& self, auto&& option) {
    option("press", self.press, "the press that chooses what stays");
    option("similarity_threshold", self.similarity_threshold, "the lowest cosine of two keys that merge",
           Range::fraction());
    option("merge_fraction", self.merge_fraction, "the most similar share of those that does merge",
           Range{.lowest = 0, .highest = 1, .excludes_lowest = true});
  }

  void compress(Layer& layer, Budget wanted) const override {
    const Budget own = press->layer_budget(layer, wanted);
    if (!layer.exceeds(own)) return;
    const at::Tensor mask = layer.mask(press->select(layer, own));
    const std::vector<at::Tensor> stays = layer.unpack(mask);
    for (int64_t head = 0; head < layer.heads(); ++head) {
      const at::Tensor kept = stays[head].nonzero().squeeze(1);
      const at::Tensor evicted = (~stays[head]).nonzero().squeeze(1);
      if (kept.numel() > 0 && evicted.numel() > 0) layer.set_values(head, merged(layer.view(head), kept, evicted));
    }
    layer.keep(mask);
  }

 private:
  at::Tensor merged(const LayerView& head, const at::Tensor& kept, const at::Tensor& evicted) const {
    constexpr double tiny = 1e-6;
    const at::Tensor keys = head.keys()[0];
    const at::Tensor directions = keys / keys.norm(2, 1, true).clamp_min(tiny);
    const at::Tensor candidates = directions.index_select(0, kept).t();
    std::vector<at::Tensor> similarities;
    std::vector<at::Tensor> nearest;
    for (const at::Tensor& tile : directions.index_select(0, evicted).split(512)) {
      std::tie(similarities.emplace_back(), nearest.emplace_back()) = at::mm(tile, candidates).max(1);
    }
    const at::Tensor similarity = at::cat(similarities);
    const at::Tensor targets = kept.index_select(0, at::cat(nearest));
    at::Tensor merges = similarity >= similarity_threshold;
    if (merge_fraction < 1) merges &= similarity >= similarity.where(merges, NAN).nanquantile(1 - merge_fraction);

    const at::Tensor values = head.values()[0];
    const at::Tensor norms = values.norm(2, 1);
    const at::Tensor own_norms = norms.index_select(0, evicted);
    const at::Tensor weights = similarity * merges * own_norms / (own_norms + norms.index_select(0, targets) + tiny);
    return add_rows(values, targets, weights.unsqueeze(1) * values.index_select(0, evicted)) /
           add_rows(at::ones_like(norms), targets, weights).unsqueeze(1);
  }
};

}  // namespace kvpress
