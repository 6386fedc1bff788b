#pragma once

#include <kvpress/press/assets.hpp>
#include <kvpress/press/runner.hpp>
#include <kvpress/press/scorer_press.hpp>

namespace kvpress {

/// DuoAttention: retrieval heads keep everything, and streaming heads only sinks and a window.
/// https://arxiv.org/abs/2410.10819
struct DuoAttentionPress : Press<DuoAttentionPress> {
  static constexpr std::string_view name = "duo_attention";
  static constexpr std::string_view summary = "cuts the heads that do not retrieve down to sinks and a window";
  double head_compression_ratio = 0;
  bool on_the_fly_scoring = false;
  std::string path;

  static void options(auto& self, auto&& option) {
    option("head_compression_ratio", self.head_compression_ratio,
           "the share of heads that stream; takes the caller's ratio", Range::fraction());
    option("on_the_fly_scoring", self.on_the_fly_scoring,
           "score the heads on the context itself, in place of a pattern");
    option("path", self.path, "the pattern, converted by tools/convert_assets.py");
  }

  void validate() const override {
    if (on_the_fly_scoring && !path.empty()) refuse("give a path or on_the_fly_scoring=true, not both");
    if (!on_the_fly_scoring) Assets::check_converted("duo_attention without on_the_fly_scoring=true", path);
  }

  void prepare(const ModelInfo& model) override {
    if (on_the_fly_scoring) return;
    const HeadShape shape = common_shape(model);
    const Assets assets(path);
    const auto size = [&](const char* what) { return assets.get(what, {1}).clamp(0, 1 << 30).item<int64_t>(); };
    window_ = {size("sink_size"), size("recent_size")};
    streams_ = streaming_heads(assets.get("head_scores", {std::ssize(model.layers), shape.kv_heads}).clamp(0, 1));
  }

  Schedule schedule() const override { return {.whole_context = on_the_fly_scoring, .revisits = true}; }
  Needs needs() const override { return {.queries = on_the_fly_scoring ? Needs::all : 0}; }
  void set_budget(Budget wanted) override { head_compression_ratio = ratio_of(wanted); }

  void after_attention(Layer& layer) const override {
    if (head_compression_ratio == 0) layer.warn("duo_attention has no head_compression_ratio, so it evicts nothing");
    if (on_the_fly_scoring) return layer.state().set("head_scores", reach(layer.views().front()));
    cut(layer, streams_[layer.index()]);
  }

  void after_context(Runner& runner) const override {
    std::vector<at::Tensor> scores;
    for (Layer& layer : runner.layers()) scores.push_back(layer.state().tensor("head_scores").cpu());
    const at::Tensor streams = streaming_heads(at::cat(scores));
    for (int64_t first = 0; Layer& layer : runner.layers()) {
      cut(layer, streams.narrow(0, first, layer.heads()));
      first += layer.heads();
    }
  }

 private:
  at::Tensor streaming_heads(const at::Tensor& scores) const {
    const int64_t count = std::llrint(static_cast<double>(scores.numel()) * head_compression_ratio);
    return (ranks(scores.flatten()) < count).view(scores.sizes());
  }

  /// [heads]: how far back the mean query looks among copies of the mean key.
  static at::Tensor reach(const LayerView& view) {
    constexpr int64_t span = 500;
    const at::Tensor positions = at::arange(span, view.options());
    const at::Tensor query = view.rope().rotate(view.queries_before_rope().mean(2), positions[-1]);
    const at::Tensor keys = view.rope().rotate(view.keys_before_rope().mean(1, true).expand({-1, span, -1}), positions);
    return (at::bmm(query, keys.transpose(1, 2)) * view.scale()).softmax(-1).cumsum(-1).mean({1, 2});
  }

  void cut(Layer& layer, const at::Tensor& streams) const {
    const int64_t small = window_.sinks + window_.recent;
    const auto kept = [&](int64_t head) { return streams[head].item<bool>() ? small : layer.length(head); };
    layer.keep(
        {.scores = layer.positions().to(at::kFloat), .quotas = scoring::quotas(layer, window_, kept), .source = name});
  }

  Pins window_{128, 256};
  at::Tensor streams_;  // [layers, heads], bool
};

}  // namespace kvpress
