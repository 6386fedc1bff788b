#pragma once

#include <kvpress/presses/snapkv.hpp>

namespace kvpress {

/// PyramidKV: SnapKV's scores, with more of the budget in early layers. https://arxiv.org/abs/2406.02069
struct PyramidKVPress : Press<PyramidKVPress, SnapKVPress> {
  static constexpr std::string_view name = "pyramidkv";
  static constexpr std::string_view summary = "snapkv with a budget that falls from layer to layer";
  double beta = 20;

  static void options(auto& self, auto&& option) {
    SnapKVPress::options(self, option);
    option("beta", self.beta, "the mean budget over the last layer's", Range::at_least(1));
  }

  Budget layer_budget(const Layer& layer, Budget wanted) const override {
    if (wanted.kept(scoring::basis(layer, 0)) == scoring::basis(layer, 0)) return wanted;
    const auto length = static_cast<double>(scoring::basis(layer, 0));
    const auto window = static_cast<double>(window_size);
    const double mean = wanted.as_ratio() ? length * (1 - *wanted.as_ratio()) : static_cast<double>(*wanted.as_count());
    const double most = std::min(2 * mean - mean / beta, length - window);
    const double least = 2 * mean - most;
    double own = mean;
    if (most >= least && least >= window) {
      own = most - (most - least) * depth(layer);
    } else if (mean > window) {  // Otherwise the window takes all, and select() warns of that.
      layer.warn(
          "pyramidkv falls back to a flat budget, which is snapkv: a pyramid needs window_size <= budget / beta, "
          "and budget + window_size <= tokens");
    }
    return Budget::count(std::max<int64_t>(1, std::llrint(own)));
  }

 private:
  /// From 0 to 1 among the layers of this kind, as a hybrid model's sliding layers are not pressed. Layers are as thick
  /// as they have heads, so the mean over all heads is 0.5.
  static double depth(const Layer& layer) {
    const ModelInfo& model = layer.model();
    int64_t before = 0;
    int64_t all = 0;
    int64_t thinnest = layer.heads();
    for (int64_t other = 0; other < std::ssize(model.layers); ++other) {
      if (model.layers[other].sliding_window != model.layers[layer.index()].sliding_window) continue;
      const int64_t heads = model.shape_of(other).kv_heads;
      before += other < layer.index() ? heads : 0;
      all += heads;
      thinnest = std::min(thinnest, heads);
    }
    if (all == thinnest) return 0.5;
    return static_cast<double>(2 * before + layer.heads() - thinnest) / static_cast<double>(2 * (all - thinnest));
  }
};

}  // namespace kvpress
