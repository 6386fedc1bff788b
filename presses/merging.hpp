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
    const at::Tensor mask = scoring::mask(layer, press->select(layer, own));
    const at::Tensor visible = layer.positions() >= layer.first_visible();
    const std::vector<at::Tensor> stays = scoring::unpack(layer, mask & visible);
    const std::vector<at::Tensor> goes = scoring::unpack(layer, ~mask & visible);
    for (int64_t head = 0; head < layer.heads(); ++head) {
      const at::Tensor kept = stays[head].nonzero().squeeze(1);
      const at::Tensor evicted = goes[head].nonzero().squeeze(1);
      if (kept.numel() > 0 && evicted.numel() > 0)
        editing::set_values(layer, head, merged(layer.view(head), kept, evicted));
    }
    layer.keep(mask);
  }

 private:
  /// For each of `sources`, the highest product with one of `candidates`, and which. Both are [count, dim].
  static std::pair<at::Tensor, at::Tensor> nearest_of(const at::Tensor& sources, const at::Tensor& candidates) {
    constexpr int64_t tile = 256;
    const int64_t count = sources.size(0);
    const at::Tensor highest = at::empty({count}, sources.options());
    const at::Tensor nearest = at::empty({count}, sources.options().dtype(at::kLong));
    // One buffer for all tiles: with small results allocated between them, the heap would never reuse a freed one.
    const at::Tensor buffer = at::empty({std::min(tile, count), candidates.size(0)}, sources.options());
    for (int64_t first = 0; first < count; first += tile) {
      const int64_t rows = std::min(tile, count - first);
      at::Tensor products = buffer.narrow(0, 0, rows);
      at::Tensor own_highest = highest.narrow(0, first, rows);
      at::Tensor own_nearest = nearest.narrow(0, first, rows);
      at::mm_out(products, sources.narrow(0, first, rows), candidates.t());
      at::max_out(own_highest, own_nearest, products, 1);
    }
    return {highest, nearest};
  }

  at::Tensor merged(const LayerView& head, const at::Tensor& kept, const at::Tensor& evicted) const {
    constexpr double tiny = 1e-6;
    const at::Tensor keys = head.keys()[0];
    const at::Tensor directions = keys / keys.norm(2, 1, true).clamp_min(tiny);
    const auto [similarity, nearest] =
        nearest_of(directions.index_select(0, evicted), directions.index_select(0, kept));
    const at::Tensor targets = kept.index_select(0, nearest);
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
