#pragma once

#include <kvpress/press/score_terms.hpp>
#include <kvpress/press/scorer_press.hpp>

namespace kvpress {

// Compactor and its two halves. https://arxiv.org/abs/2507.08143

struct NonCausalAttnPress : ScorerPress<NonCausalAttnPress> {
  static constexpr std::string_view name = "non_causal_attn";
  static constexpr std::string_view summary = "keeps what its whole chunk attends to, in both directions";
  int64_t chunk_size = 256;

  static void options(auto& self, auto&& option) {
    option("chunk_size", self.chunk_size, "tokens in a chunk", Range::at_least(1));
  }

  Needs needs() const override { return {.queries = Needs::all, .every_token = true}; }

  at::Tensor score(const LayerView& view) const override { return scores(view, chunk_size); }

  static at::Tensor scores(const LayerView& view, int64_t chunk_size) {
    std::vector<at::Tensor> received;
    for (int64_t first = 0; first < view.entries(); first += chunk_size) {
      const LayerView chunk = view.slice(first, std::min(view.entries(), first + chunk_size), 0);
      // Unscaled, as published.
      received.push_back(
          at::matmul(chunk.queries(), chunk.keys().unsqueeze(1).transpose(2, 3)).softmax(-1).sum(2).mean(1));
    }
    return scoring::standardized(at::avg_pool1d(at::cat(received, 1) * view.value_norms(), 3, 1, 1));
  }
};

struct LeverageScorePress : ScorerPress<LeverageScorePress> {
  static constexpr std::string_view name = "leverage_score";
  static constexpr std::string_view summary = "keeps the keys that are statistical outliers";
  int64_t sketch_dimension = 48;

  static void options(auto& self, auto&& option) {
    option("sketch_dimension", self.sketch_dimension, "size of the random projection", Range{1, 4096});
  }

  at::Tensor score(const LayerView& view) const override { return scores(view, sketch_dimension); }

  static at::Tensor scores(const LayerView& view, int64_t sketch_dimension) {
    const at::Tensor draws =
        at::randn({view.heads(), view.shape().head_dim, sketch_dimension}, view.generator(), at::kFloat);
    const at::Tensor sketch = upload(draws, view.options().device()) / std::sqrt(sketch_dimension);
    const auto sketched = [&](const LayerView& block) {
      return at::bmm(block.keys_before_rope(), sketch).transpose(1, 2);
    };
    // In float64, where the small ridge is enough to keep the Gram matrix definite. [heads, entries, sketch]
    const at::Tensor rows = view.in_blocks(sketched).transpose(1, 2).to(at::kDouble);
    rows.sub_(rows.mean(1, /*keepdim=*/true));
    const at::Tensor gram = at::bmm(rows.transpose(1, 2), rows) + 0.01 * at::eye(sketch_dimension, rows.options());
    load_solvers(gram.device());
    return scoring::standardized((at::bmm(rows, std::get<0>(at::linalg_inv_ex(gram))) * rows).sum(-1).clamp_min(0));
  }
};

struct CompactorPress : ScorerPress<CompactorPress> {
  static constexpr std::string_view name = "compactor";
  static constexpr std::string_view summary = "blends leverage_score and non_causal_attn";
  int64_t sink_size_start = 8;
  int64_t sink_size_end = 4;
  int64_t chunk_size = 256;
  int64_t sketch_dimension = 48;
  std::optional<double> blending;

  static void options(auto& self, auto&& option) {
    option("sink_size_start", self.sink_size_start, "leading tokens that always stay", Range::at_least(0));
    option("sink_size_end", self.sink_size_end, "recent tokens that always stay", Range::at_least(0));
    NonCausalAttnPress::options(self, option);
    LeverageScorePress::options(self, option);
    option("blending", self.blending, "the weight of the leverage scores; by default the compression ratio",
           Range{0, 1e6});
  }

  Needs needs() const override { return {.queries = Needs::all, .every_token = true}; }
  Pins pins(const Extent& /*extent*/) const override { return {sink_size_start, sink_size_end}; }

  at::Tensor score(const LayerView& view) const override {
    const int64_t end = view.entries() - sink_size_end;
    if (end <= sink_size_start) return at::zeros({view.heads(), view.entries()}, view.options());
    const LayerView middle = view.slice(sink_size_start, end, view.kept());
    const double weight = blending.value_or(1 - static_cast<double>(view.kept()) / static_cast<double>(view.entries()));
    const at::Tensor blend =
        weight * LeverageScorePress::scores(middle, sketch_dimension) + NonCausalAttnPress::scores(middle, chunk_size);
    return at::constant_pad_nd(blend, {sink_size_start, sink_size_end});
  }
};

}  // namespace kvpress
