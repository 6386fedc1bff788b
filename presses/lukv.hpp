#pragma once

#include <kvpress/press/assets.hpp>
#include <kvpress/presses/expected_attention.hpp>

namespace kvpress {

/// LU-KV: each head's budget comes from curves that were profiled beforehand. https://arxiv.org/abs/2602.08585
struct LUKVPress : Press<LUKVPress, Selector> {
  static constexpr std::string_view name = "lukv";
  static constexpr std::string_view summary = "gives each head a budget from profiled curves";
  AnyScorer press;
  int64_t sink = 4;
  int64_t window = 1;
  std::string path;

  LUKVPress() {
    ExpectedAttentionPress scorer;
    scorer.epsilon = 0.02;
    press = scorer;
  }

  static void options(auto& self, auto&& option) {
    option("press", self.press, "the scorer that the curves were made for");
    option("sink", self.sink, "leading tokens that always stay", Range::at_least(0));
    option("window", self.window, "recent tokens that always stay", Range::at_least(0));
    option("path", self.path, "the curves, converted by tools/convert_assets.py; required");
  }

  void validate() const override { Assets::check_converted(name, path); }

  void prepare(const ModelInfo& model) override {
    const HeadShape shape = common_shape(model);
    kept_shares_ = (1 - Assets(path).get("budget_curves", {99, std::ssize(model.layers), shape.kv_heads})).clamp(0, 1);
  }

  /// The curves may ask more of a head than the mean budget does, so only a budget that keeps everything is skipped.
  void compress(Layer& layer, Budget wanted) const override {
    if (layer.kept(wanted, 0) < scoring::basis(layer, 0)) layer.keep(select(layer, wanted));
  }

  Selection select(const Layer& layer, Budget wanted) const override {
    Selection selection{.scores = scoring::score(layer, *press, wanted), .source = press->press_name()};
    const std::vector<int64_t> counts = head_budgets(layer, wanted);
    // The curves leave some heads next to nothing on purpose, so only the mean budget is worth a warning.
    const int64_t mean = layer.kept(wanted, 0);
    scoring::check_pins(layer, *press, pins(layer, 0, mean), mean);
    for (int64_t head = 0; head < layer.heads(); ++head) {
      selection.quotas.push_back(scoring::quota(layer, head, pins(layer, head, counts[head]), counts[head]));
    }
    return selection;
  }

 private:
  Pins pins(const Layer& layer, int64_t head, int64_t kept) const {
    const Pins own = scoring::pins(layer, *press, head, kept);
    return {std::max(sink, own.sinks), std::max(window, own.recent)};
  }

  std::vector<int64_t> head_budgets(const Layer& layer, Budget wanted) const {
    const auto length = static_cast<double>(scoring::basis(layer, 0));
    const double ratio = wanted.as_ratio().value_or(1 - static_cast<double>(layer.kept(wanted, 0)) / length);
    const at::Tensor shares = kept_shares_[std::clamp<int64_t>(std::llrint(100 * ratio) - 1, 0, 98)];
    // The curves come in steps of 1%, so they are scaled to meet a count.
    const double scale = wanted.as_count() ? (1 - ratio) / std::max(shares.mean().item<double>(), 1e-9) : 1;
    const at::Tensor ideal = shares[layer.index()] * (length * scale);
    const at::Tensor counts = ideal.floor();
    const int64_t remainder = std::llrint(ideal.sum().item<double>()) - counts.sum().item<int64_t>();
    const at::Tensor rounded_up = ranks(counts - ideal) < remainder;
    const at::Tensor whole = (counts + rounded_up).clamp_min(1).to(at::kLong);
    return {whole.const_data_ptr<int64_t>(), whole.const_data_ptr<int64_t>() + layer.heads()};
  }

  at::Tensor kept_shares_;  // [ratio in percent − 1, layers, heads]
};

}  // namespace kvpress
