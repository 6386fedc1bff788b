#pragma once

#include <kvpress/ops/linear.hpp>
#include <kvpress/press/assets.hpp>
#include <kvpress/press/scorer_press.hpp>

namespace kvpress {

/// KVzap: a small network predicts KVzip's score from a token's hidden state. https://arxiv.org/abs/2601.07891
struct KVzapPress : ScorerPress<KVzapPress> {
  static constexpr std::string_view name = "kvzap";
  static constexpr std::string_view summary = "predicts each token's worth with a learned network";
  std::string model_type = "mlp";
  std::string path;

  static void options(auto& self, auto&& option) {
    option("model_type", self.model_type, "\"mlp\" or \"linear\": which published network to use");
    option("path", self.path, "a folder or hub name; by default nvidia/KVzap-{model_type}-{model}");
  }

  void validate() const override {
    require_one_of("model_type", model_type, {"mlp", "linear"});
    Assets::check_place(path);
  }

  void prepare(const ModelInfo& model) override {
    const Assets assets(path.empty() ? "nvidia/KVzap-" + model_type + "-" + Assets::short_name(model) : path);
    const auto prefix = [](int64_t layer) { return "layers." + std::to_string(layer) + "."; };
    const bool is_linear = assets.contains("layers.0.weight");
    if (assets.contains(prefix(std::ssize(model.layers)) + (is_linear ? "weight" : "0.weight"))) {
      refuse(assets.file().string() + " does not fit this model: it has more layers");
    }
    networks_.assign(model.layers.size(), {});
    for (int64_t layer = 0; layer < std::ssize(networks_); ++layer) {
      const auto add = [&](const std::string& part, int64_t out, int64_t in) {
        const at::Device device = model.layers[layer].device;
        const at::Tensor weight = assets.get(prefix(layer) + part + "weight", {out, in}, device);
        networks_[layer].push_back({weight, assets.get(prefix(layer) + part + "bias", {weight.size(0)}, device)});
        return weight.size(0);
      };
      add(is_linear ? "" : "2.", model.shape_of(layer).kv_heads,
          is_linear ? model.hidden_size : add("0.", -1, model.hidden_size));
    }
  }

  Needs needs() const override { return {.hidden_states = Needs::all, .entrywise = true}; }
  bool scores_any_sequence() const override { return is_exactly<KVzapPress>(); }

  at::Tensor score(const LayerView& view) const override {
    const std::vector<ops::Projection>& network = networks_[view.layer_index()];
    at::Tensor state = view.hidden_states().contiguous();
    if (network.size() > 1) state = at::gelu(ops::linear(state, {&network.front(), 1}));
    return view.own_heads(ops::linear(state, {&network.back(), 1}).t());
  }

 private:
  std::vector<std::vector<ops::Projection>> networks_;
};

}  // namespace kvpress
