#pragma once

#include <kvpress/press/scorer_press.hpp>

namespace kvpress {

/// FINCH: keeps what the question attends to. It acts as each question is fed, so the context is prefilled once and
/// stays whole, and each answer comes from its own compressed fork.
/// https://direct.mit.edu/tacl/article/doi/10.1162/tacl_a_00716/125280
struct FinchPress : Press<FinchPress, BudgetedPress> {
  static constexpr std::string_view name = "finch";
  static constexpr std::string_view summary = "keeps what the question attends to";
  std::optional<int64_t> chunk_length;
  bool normalize_scores = true;
  bool rerotate_keys = true;

  static void options(auto& self, auto&& option) {
    option("chunk_length", self.chunk_length, "if given, each chunk of this length keeps its share",
           Range::at_least(1));
    option("normalize_scores", self.normalize_scores, "weigh each query by the number of tokens it sees");
    option("rerotate_keys", self.rerotate_keys, "re-rotate the survivors to consecutive positions");
  }

  Schedule schedule() const override { return {.context = false, .question = true}; }
  Needs needs() const override { return {.queries = Needs::all}; }

  void compress(Layer& layer, Budget wanted) const override {
    if (!layer.exceeds(wanted)) return;
    const Pins question{.recent = layer.tokens()};
    scoring::check_pins(layer, name, question, layer.kept(wanted, 0));
    const auto mask_of = [&](const LayerView& view) {
      const at::Tensor scores = score(view);
      const auto choose = [&](const LayerView& chunk, int64_t first) {
        const int64_t after = view.entries() - first - chunk.entries();
        return chunk.best(scores.narrow(1, first, chunk.entries()), {.recent = question.recent - after}, chunk.kept());
      };
      return scoring::choose_by_chunk(layer, view, chunk_length.value_or(view.entries()), choose);
    };
    // The question stays even where its chunk's share is too small for it.
    layer.keep({.scores = scoring::pack(layer, mask_of, wanted).to(at::kFloat),
                .quotas = scoring::quotas(layer, question, wanted),
                .source = name});
    if (rerotate_keys) editing::renumber(layer);
  }

 private:
  at::Tensor score(const LayerView& view) const {
    if (!normalize_scores) return view.received_attention().mean(1);
    const at::Tensor seen = view.query_positions().unsqueeze(1);
    at::Tensor sum = at::zeros({view.heads(), view.entries()}, view.options());
    view.for_attention_tiles([&](int64_t first, const at::Tensor& weights) {
      sum += (weights * seen.narrow(0, first, weights.size(2))).sum({1, 2});
    });
    return sum;
  }
};

}  // namespace kvpress
