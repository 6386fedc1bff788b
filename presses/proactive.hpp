#pragma once

#include <kvpress/press/assets.hpp>
#include <kvpress/press/scorer_press.hpp>

namespace kvpress {

/// ProactiveCache: scores by distance alone, from prototypes of each head's attention that `kvpress profile` builds.
/// https://github.com/skhavin/proactive-cache
///
/// The published score is a running sum over distance. That only rises, so it keeps the oldest tokens whatever the
/// prototypes hold. With `cumulative=false` their values count.
struct ProactiveCachePress : ScorerPress<ProactiveCachePress> {
  static constexpr std::string_view name = "proactive";
  static constexpr std::string_view summary = "scores by distance from attention prototypes, without queries";
  std::string prototype_path;
  bool cumulative = true;

  ProactiveCachePress() { compression_ratio = 0.5; }

  static void options(auto& self, auto&& option) {
    option("prototype_path", self.prototype_path, "a file from `kvpress profile`; without it, sinks and recency");
    option("cumulative", self.cumulative, "score by the running sum over distance, not by the value");
  }

  std::optional<Budget> target() const override {
    return budget ? Budget::count(*budget) : Budget::ratio(compression_ratio.value_or(0.5));
  }

  void validate() const override {
    if (prototype_path.empty()) return;
    if (!std::filesystem::exists(prototype_path)) refuse(prototype_path + " does not exist");
    prototypes();
  }

  void prepare(const ModelInfo& model) override {
    if (prototype_path.empty()) return;
    const HeadShape shape = common_shape(model);
    const at::Tensor centroids = prototypes().get("centroids", {std::ssize(model.layers), shape.query_heads, -1, -1});
    const at::Tensor sum = centroids.select(2, 0).to(at::kDouble).sum(at::IntArrayRef{0, 1});
    // As ranks, because a running sum's late steps are too small for float32. Equal values keep equal ranks.
    const at::Tensor worth = cumulative ? sum.cumsum(0) : sum;
    const at::Tensor ranked = at::searchsorted(std::get<0>(worth.sort()), worth).to(at::kFloat);
    by_distance_ = Assets::by_layer(ranked.expand({std::ssize(model.layers), -1}), model);
  }

  Pins pins(const Extent& extent) const override {
    return {.sinks = 4, .recent = std::max<int64_t>(8, extent.kept / 2)};
  }

  at::Tensor score(const LayerView& view) const override {
    const at::Tensor distance = view.next_position() - 1 - view.positions();
    if (by_distance_.empty()) return -distance;
    const at::Tensor& worth = by_distance_[view.layer_index()];
    return worth.take(distance.clamp_max(worth.size(0) - 1));
  }

 private:
  Assets prototypes() const {
    try {
      Assets assets(prototype_path);
      assets.require_version("1");
      return assets;
    } catch (const InputError& error) {
      refuse(error.what() + std::string("; `kvpress profile` builds prototypes"));
    }
  }

  std::vector<at::Tensor> by_distance_;  // The same for each layer, on its device
};

}  // namespace kvpress
