#pragma once

#include <kvpress/press/scorer_press.hpp>

namespace kvpress {

struct PerLayerCompressionPress : Press<PerLayerCompressionPress> {
  static constexpr std::string_view name = "per_layer_compression";
  static constexpr std::string_view summary = "gives each layer its own ratio";
  AnySelector press;
  std::vector<double> compression_ratios;

  explicit PerLayerCompressionPress(AnySelector inner = {}, std::vector<double> ratios = {})
      : press(std::move(inner)), compression_ratios(std::move(ratios)) {}

  static void options(auto& self, auto&& option) {
    option("press", self.press, "the press that chooses what stays");
    option("compression_ratios", self.compression_ratios, "one for each layer", Range::ratio());
  }

  void validate() const override {
    if (compression_ratios.empty()) refuse("it needs compression_ratios, one for each layer");
  }

  void prepare(const ModelInfo& model) override {
    if (compression_ratios.size() == model.layers.size()) return;
    refuse("it has " + std::to_string(compression_ratios.size()) + " ratios for " +
           std::to_string(model.layers.size()) + " layers");
  }

  void after_attention(Layer& layer) const override {
    const Budget own = Budget::ratio(compression_ratios[layer.index()]);
    if (layer.exceeds(own)) layer.keep(press->select(layer, own));
  }
};

}  // namespace kvpress
