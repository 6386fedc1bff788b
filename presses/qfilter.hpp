#pragma once

#include <kvpress/press/assets.hpp>
#include <kvpress/press/scorer_press.hpp>

namespace kvpress {

/// Q-Filters: a key's projection on its head's main query direction. https://arxiv.org/abs/2503.02812
struct QFilterPress : ScorerPress<QFilterPress> {
  static constexpr std::string_view name = "qfilter";
  static constexpr std::string_view summary = "scores keys with a learned direction for each head";
  std::string path;

  static void options(auto& self, auto&& option) {
    option("path", self.path, "a folder or hub name; by default nthngdy/{model}_qfilt");
  }

  void validate() const override { Assets::check_place(path); }

  void prepare(const ModelInfo& model) override {
    const HeadShape shape = common_shape(model);
    std::string base = Assets::short_name(model);
    if (base.starts_with("Meta-Llama") && !base.starts_with("Meta-Llama-3.1-405B")) base.erase(0, 5);
    const Assets assets(path.empty() ? "nthngdy/" + base + "_qfilt" : path);
    filters_ =
        Assets::by_layer(assets.get("q_filters", {std::ssize(model.layers), shape.kv_heads, shape.head_dim}), model);
  }

  Needs needs() const override { return {.entrywise = true}; }
  bool scores_any_sequence() const override { return is_exactly<QFilterPress>(); }

  at::Tensor score(const LayerView& view) const override {
    const at::Tensor filters = view.own_heads(filters_[view.layer_index()]).unsqueeze(2);
    return -view.in_blocks([&](const LayerView& block) { return at::bmm(block.keys(), filters).squeeze(2); });
  }

 private:
  std::vector<at::Tensor> filters_;
};

}  // namespace kvpress
