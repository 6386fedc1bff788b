#pragma once

#include <kvpress/presses/snapkv.hpp>

namespace kvpress {

/// ChunkKV: keeps whole runs of tokens, so that phrases stay intact. https://arxiv.org/abs/2502.00299
///
/// Chunks go by their mean score over all heads, and the best tokens of the next chunk meet the budget exactly.
struct ChunkKVPress : Press<ChunkKVPress, ScorerWrapper<Selector>> {
  static constexpr std::string_view name = "chunkkv";
  static constexpr std::string_view summary = "keeps the chunks with the best mean score";
  int64_t chunk_length = 20;

  explicit ChunkKVPress(AnyScorer scorer = SnapKVPress()) { press = std::move(scorer); }

  static void options(auto& self, auto&& option) {
    option("press", self.press, "the scorer");
    option("chunk_length", self.chunk_length, "tokens in a chunk", Range::at_least(1));
  }

  Selection select(const Layer& layer, Budget wanted) const override {
    Selection selection = press->select(layer, wanted);
    const at::Tensor counts = at::zeros_like(selection.scores);  // 1 where an entry is not pinned
    const std::vector<at::Tensor> heads = scoring::unpack(layer, counts);
    for (int64_t head = 0; head < layer.heads(); ++head) {
      heads[head].slice(0, selection.quotas[head].first, layer.length(head) - selection.quotas[head].last).fill_(1);
    }
    const at::Tensor chunk = layer.positions().div(chunk_length, "floor");
    const auto by_chunk = [&](const at::Tensor& values) {
      return add_rows(at::zeros({layer.next_position() / chunk_length + 1}, values.options()), chunk, values);
    };
    const at::Tensor means = by_chunk(selection.scores.where(counts > 0, 0)) / by_chunk(counts).clamp_min(1);
    const at::Tensor chunk_rank = ranks(means).index_select(0, chunk);

    // Ranks by chunk, then by token, within each head, where they stay exact in float32.
    const at::Tensor token_scores = scoring::mean_by_position(layer, selection.scores);
    const std::vector<at::Tensor> chunk_ranks = scoring::unpack(layer, chunk_rank);
    std::vector<at::Tensor> order = scoring::unpack(layer, token_scores);
    for (int64_t head = 0; head < layer.heads(); ++head) {
      order[head] = ranks(chunk_ranks[head] * layer.length(head) + ranks(order[head]));
    }
    selection.scores = at::where(token_scores.isnan(), token_scores, at::cat(order));
    return selection;
  }
};

}  // namespace kvpress
