#pragma once

#include <kvpress/press/score_terms.hpp>
#include <kvpress/press/scorer_press.hpp>

namespace kvpress {

/// CapKV: the leverage of a value in the directions that expected queries reach. https://arxiv.org/abs/2604.25975
struct CapPress : ScorerPress<CapPress> {
  static constexpr std::string_view name = "cap";
  static constexpr std::string_view summary = "keeps the values that add the most information for expected queries";
  double tau = 5;
  int64_t n_future_positions = 512;
  int64_t n_sink = 4;
  double epsilon = 1e-6;

  static void options(auto& self, auto&& option) {
    option("tau", self.tau, "how sharply a key's likeness to the mean query counts", Range{0, 1e6});
    option("n_future_positions", self.n_future_positions, "positions to average RoPE over", Range{1, 1 << 20});
    option("n_sink", self.n_sink, "leading tokens that always stay", Range::at_least(0));
    option("epsilon", self.epsilon, "the least weight of an entry", Range{0, 1e6});
  }

  Needs needs() const override { return {.queries = Needs::all}; }
  Pins pins(const Extent& /*extent*/) const override { return {.sinks = n_sink}; }

  at::Tensor score(const LayerView& view) const override {
    if (view.entries() <= n_sink) return at::zeros({view.heads(), view.entries()}, view.options());
    const auto unit = [](const at::Tensor& vectors) { return vectors / vectors.norm(2, -1, true).clamp_min(1e-12); };
    const at::Tensor anchors = at::matmul(scoring::typical_queries(view, n_sink).mean(2),
                                          scoring::mean_future_rotation(view, n_future_positions));
    const LayerView rest = view.slice(n_sink, view.entries(), 0);
    const at::Tensor likeness = rest.in_blocks(
        [&](const LayerView& block) { return at::bmm(unit(anchors), unit(block.keys()).transpose(1, 2)); });
    const at::Tensor weights = (tau * (likeness - likeness.amax(-1, true))).exp();  // [heads, group, entries]

    const at::Tensor values = rest.values().unsqueeze(1);
    const at::Tensor capacity = at::matmul(values.transpose(2, 3), values * (weights + epsilon).unsqueeze(-1)) +
                                at::eye(values.size(3), view.options());
    load_solvers(capacity.device());
    const at::Tensor inverse = std::get<0>(at::linalg_inv_ex(capacity.to(at::kDouble))).to(at::kFloat);
    return at::constant_pad_nd((weights * (at::matmul(values, inverse) * values).sum(-1)).mean(1), {n_sink, 0});
  }
};

}  // namespace kvpress
