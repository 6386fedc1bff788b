#pragma once

#include <kvpress/presses/snapkv.hpp>

namespace kvpress {

/// ChunkKV, but a chunk that owes a high score to a few of its tokens keeps only those. From NVIDIA's kvpress 0.5.5.
///
/// A chunk is gated if its mean score is at least the median, and the entropy of its scores is below the median.
struct EntropyGatedChunkKVPress : Press<EntropyGatedChunkKVPress, ScorerWrapper<Selector>> {
  static constexpr std::string_view name = "entropy_gated_chunkkv";
  static constexpr std::string_view summary = "keeps the best chunks, and of a spiky one only its best tokens";
  int64_t chunk_length = 10;
  int64_t low_entropy_chunk_length = 4;

  explicit EntropyGatedChunkKVPress(AnyScorer scorer = SnapKVPress()) { press = std::move(scorer); }

  static void options(auto& self, auto&& option) {
    option("press", self.press, "the scorer");
    option("chunk_length", self.chunk_length, "tokens in a chunk", Range::at_least(2));
    option("low_entropy_chunk_length", self.low_entropy_chunk_length, "tokens that a spiky chunk keeps",
           Range::at_least(1));
  }

  void validate() const override {
    if (low_entropy_chunk_length >= chunk_length) refuse("low_entropy_chunk_length must be below chunk_length");
  }

  Selection select(const Layer& layer, Budget wanted) const override {
    Selection selection = press->select(layer, wanted);
    const at::Tensor order = token_order(chunks_of(layer, selection)).index_select(0, layer.positions());
    selection.scores = at::where(selection.scores.isnan(), selection.scores, order);
    return selection;
  }

 private:
  /// Each is [chunks, tokens of a chunk], by position.
  struct Chunks {
    at::Tensor scores;    ///< The mean over the heads in which the token competes, else 0
    at::Tensor competes;  ///< Bool
    at::Tensor is_held;   ///< Bool: it competes or is pinned
  };

  Chunks chunks_of(const Layer& layer, const Selection& selection) const {
    const at::Tensor competes = at::zeros_like(selection.scores);
    const std::vector<at::Tensor> competing = scoring::unpack(layer, competes);
    for (int64_t head = 0; head < layer.heads(); ++head) {
      competing[head].slice(0, selection.quotas[head].first, layer.length(head) - selection.quotas[head].last).fill_(1);
    }
    const int64_t width = std::min(chunk_length, layer.next_position());
    const int64_t count = (layer.next_position() + width - 1) / width;
    const at::Tensor positions = layer.positions();
    const auto by_position = [&](const at::Tensor& packed) {
      return add_rows(at::zeros({count * width}, packed.options()), positions, packed).view({count, width});
    };
    const at::Tensor heads = by_position(competes);
    return {.scores = by_position(selection.scores.where(competes > 0, 0)) / heads.clamp_min(1),
            .competes = heads > 0,
            .is_held = by_position(at::ones_like(competes)) > 0};
  }

  /// [chunks], from 0 for one token with all of the score to 1 for equal scores.
  static at::Tensor entropies(const Chunks& chunks) {
    constexpr double epsilon = 1e-8;
    const at::Tensor lifted = (chunks.scores - chunks.scores.amin(1, true).clamp_max(0)) * chunks.competes;
    const at::Tensor shares = lifted / (lifted.sum(1, true) + epsilon);
    const at::Tensor sizes = chunks.competes.sum(1);
    return (-(shares * (shares + epsilon).log()).sum(1) / sizes.log()).clamp(0, 1).where(sizes > 1, 0);
  }

  /// A rank for each position: first what the gate lets through, chunk by chunk, and then the rest by its own score.
  at::Tensor token_order(const Chunks& chunks) const {
    // A chunk that is all pinned counts as high and even, and one that is gone does not count.
    const at::Tensor is_scored = chunks.competes.any(1);
    const at::Tensor unscored = at::where(chunks.is_held.any(1), INFINITY, NAN).to(at::kFloat);
    const at::Tensor means = (chunks.scores.sum(1) / chunks.competes.sum(1)).where(is_scored, unscored);
    const at::Tensor entropy = entropies(chunks).where(is_scored, unscored);
    const auto median = [](const at::Tensor& values) { return std::get<0>(values.nanmedian(0)); };
    const at::Tensor is_gated = (means >= median(means)) & (entropy < median(entropy));

    const at::Tensor scores = chunks.scores.where(chunks.competes, -INFINITY);
    const int64_t width = scores.size(1);
    const at::Tensor within_chunk = ranks(scores);
    const at::Tensor is_held_back = is_gated.unsqueeze(1) & (within_chunk < width - low_entropy_chunk_length);
    const at::Tensor by_chunk = scores.numel() + ranks(means).unsqueeze(1) * width + within_chunk;
    return ranks(at::where(is_held_back.flatten(), ranks(scores.flatten()), by_chunk.flatten())).to(at::kFloat);
  }
};

}  // namespace kvpress
