#pragma once

#include <kvpress/press/scorer_press.hpp>

namespace kvpress {

/// CurDKV: approximate leverage scores of keys and values. https://arxiv.org/abs/2509.15038
struct CURPress : ScorerPress<CURPress> {
  static constexpr std::string_view name = "cur";
  static constexpr std::string_view summary = "keeps the keys and values with the most leverage among their neighbours";
  int64_t num_sinks = 4;
  std::string leverage_type = "kv_product";
  bool use_random_leverage = false;
  bool use_local_approximation = true;
  int64_t local_window_size = 16;

  static void options(auto& self, auto&& option) {
    option("num_sinks", self.num_sinks, "leading tokens that always stay", Range::at_least(0));
    option("leverage_type", self.leverage_type, R"("key", "value", "kv_avg" or "kv_product")");
    option("use_random_leverage", self.use_random_leverage, "project to 20 random channels first");
    option("use_local_approximation", self.use_local_approximation, "normalise within windows");
    option("local_window_size", self.local_window_size, "entries in such a window", Range::at_least(1));
  }

  void validate() const override {
    require_one_of("leverage_type", leverage_type, {"key", "value", "kv_avg", "kv_product"});
  }

  Pins pins(const Extent& /*extent*/) const override { return {.sinks = num_sinks}; }

  at::Tensor score(const LayerView& view) const override {
    at::Tensor sketch;
    if (use_random_leverage)
      sketch = upload(at::randn({view.shape().head_dim, 20}, view.generator(), at::kFloat), view.options().device());
    const auto leverage = [&](auto keys_or_values) {
      const at::Tensor energy = view.in_blocks([&](const LayerView& block) {
        const at::Tensor states = std::invoke(keys_or_values, block);
        return (sketch.defined() ? at::matmul(states, sketch) : states).square().sum(-1);
      });
      if (!use_local_approximation) return energy.contiguous();
      const int64_t window = std::min(local_window_size, view.entries());
      const at::Tensor padded = at::constant_pad_nd(energy, {0, (window - view.entries() % window) % window});
      return shares(padded.unflatten(1, {-1, window})).flatten(1).narrow(1, 0, view.entries());
    };
    if (leverage_type == "key") return shares(leverage(&LayerView::keys));
    if (leverage_type == "value") return shares(leverage(&LayerView::values));
    const at::Tensor of_keys = leverage(&LayerView::keys);
    const at::Tensor of_values = leverage(&LayerView::values);
    return shares(leverage_type == "kv_avg" ? of_keys + of_values : of_keys * of_values);
  }

 private:
  static at::Tensor shares(const at::Tensor& amounts) { return amounts / amounts.sum(-1, true).clamp_min(1e-30); }
};

}  // namespace kvpress
