#pragma once

#include <kvpress/press/assets.hpp>
#include <kvpress/press/runner.hpp>
#include <kvpress/press/scorer_press.hpp>

namespace kvpress {

/// Fast KVzip: learned gates predict KVzip's scores from hidden states. Alone, it shares the budget among all heads and
/// layers; under a wrapper it is a scorer like any other. https://arxiv.org/abs/2601.17668
struct FastKVzipPress : ScorerPress<FastKVzipPress> {
  static constexpr std::string_view name = "fastkvzip";
  static constexpr std::string_view summary = "predicts kvzip's scores with learned gates";
  bool layerwise = false;
  int64_t n_sink = 4;
  int64_t window_size = 4096;
  double window_ratio = 0.02;
  std::string path;

  static void options(auto& self, auto&& option) {
    option("layerwise", self.layerwise, "give each layer the same budget");
    option("n_sink", self.n_sink, "leading tokens that always stay", Range::at_least(0));
    option("window_size", self.window_size, "recent tokens that always stay, from 32,000 tokens on",
           Range::at_least(0));
    option("window_ratio", self.window_ratio, "their share of a shorter context", Range::fraction());
    option("path", self.path, "the gates, converted by tools/convert_assets.py; required");
  }

  void validate() const override { Assets::check_converted(name, path); }

  void prepare(const ModelInfo& model) override {
    const Assets assets(path);
    gates_.clear();
    for (const LayerInfo& layer : model.layers) {
      const auto get = [&](const char* part, at::IntArrayRef shape) {
        return assets.get("layers." + std::to_string(gates_.size()) + "." + part, shape, layer.device);
      };
      const HeadShape shape = model.shape_of(std::ssize(gates_));
      const int64_t dim = get("q_norm.weight", {-1}).size(0);
      gates_.push_back({get("q_proj.weight", {shape.query_heads * dim, model.hidden_size}),
                        get("q_proj.bias", {shape.query_heads * dim}),
                        get("k_proj.weight", {shape.kv_heads * dim, model.hidden_size}), get("q_norm.weight", {dim}),
                        get("k_norm.weight", {dim}), get("k_base", {shape.kv_heads, 1, -1, dim}),
                        get("b", {shape.kv_heads, 1, shape.group_size()})});
    }
  }

  Schedule schedule() const override { return {.whole_context = true}; }
  Needs needs() const override { return {.hidden_states = Needs::all, .entrywise = true}; }

  Pins pins(const Extent& extent) const override {
    return {n_sink, extent.entries < 32000 ? share_or_one(extent.entries, window_ratio) : window_size};
  }

  at::Tensor score(const LayerView& view) const override {
    const Gate& gate = gates_[view.layer_index()];
    const at::Tensor hidden = view.hidden_states();
    const int64_t dim = gate.query_norm.size(0);
    const auto project = [&](const at::Tensor& weight, const at::Tensor& bias, const at::Tensor& norm) {
      const at::Tensor heads = at::linear(hidden, weight, bias).unflatten(1, {view.shape().kv_heads, -1, dim});
      return at::rms_norm(heads, {dim}, norm, 1e-6).transpose(0, 1);  // [heads, tokens, group or 1, dim]
    };
    const at::Tensor queries = project(gate.query_weight, gate.query_bias, gate.query_norm) / std::sqrt(dim);
    const at::Tensor own = (queries * project(gate.key_weight, {}, gate.key_norm)).sum(-1) + gate.bias;
    const at::Tensor sinks = at::matmul(queries, gate.sink_keys.transpose(2, 3)).logsumexp(-1);
    return view.own_heads((own - sinks).sigmoid().mean(-1));
  }

  void after_attention(Layer& /*layer*/) const override {}

  void after_context(Runner& runner) const override {
    const Layer& first = runner.layers().front();
    const std::optional<Budget> wanted = target_or_warn(first);
    if (!wanted) return;
    std::vector<at::Tensor> scores;
    for (const Layer& layer : runner.layers()) scores.push_back(scoring::score(layer, *this));
    runner.keep_best(scores, pins({.entries = std::ssize(runner.tokens())}), first.kept(*wanted, 0), layerwise, name);
  }

 private:
  struct Gate {
    at::Tensor query_weight, query_bias, key_weight, query_norm, key_norm, sink_keys, bias;
  };
  std::vector<Gate> gates_;
};

}  // namespace kvpress
