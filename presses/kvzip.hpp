#pragma once

#include <kvpress/press/runner.hpp>
#include <kvpress/press/score_terms.hpp>

namespace kvpress {

/// KVzip: the model repeats the context, and an entry scores the most attention that it gets meanwhile. All heads and
/// layers share the budget. It costs one or two more prefills. https://arxiv.org/abs/2505.23416
struct KVzipPress : Press<KVzipPress, WholeContextPress> {
  static constexpr std::string_view name = "kvzip";
  static constexpr std::string_view summary = "keeps what the model needs to repeat the context";
  bool layerwise = false;
  int64_t n_sink = 4;
  bool kvzip_plus_normalization = false;
  std::optional<int64_t> chunk_size;

  static void options(auto& self, auto&& option) {
    option("layerwise", self.layerwise, "give each layer the same budget");
    option("n_sink", self.n_sink, "leading tokens that always stay", Range::at_least(0));
    option("kvzip_plus_normalization", self.kvzip_plus_normalization,
           "KVzip+: weigh by the effect on the hidden state");
    option("chunk_size", self.chunk_size, "tokens that one pass repeats; by default 2048", Range::at_least(1));
  }

  Needs needs() const override {
    return {.queries = Needs::all,
            .hidden_states = kvzip_plus_normalization ? Needs::all : 0,
            .output_projection = kvzip_plus_normalization};
  }

  void compress_context(Runner& runner, Budget wanted) const override {
    const int64_t kept = runner.layers().front().kept(wanted, 0);
    runner.keep_best(repetition_scores(runner), {.sinks = n_sink}, kept, layerwise, press_name());
  }

 protected:
  /// Packed, for each of the runner's layers.
  std::vector<at::Tensor> repetition_scores(Runner& runner) const {
    constexpr int64_t most_cue_tokens = 8;
    const int64_t chunk_tokens = chunk_size.value_or(2048);
    const int64_t cue_tokens = std::min(most_cue_tokens, chunk_tokens);
    const std::span<const TokenId> context = runner.tokens();
    const PromptInfo& prompt = runner.prompt();
    std::vector<at::Tensor> scores;
    for (const Layer& layer : runner.layers())
      scores.push_back(at::zeros({layer.heads() * std::ssize(context)}, layer.view(0).options()));

    for (int64_t begin = prompt.opening_tokens; begin < std::ssize(context); begin += chunk_tokens) {
      const int64_t end = std::min(std::ssize(context), begin + chunk_tokens);
      // The tokens before a later chunk tell the model where to start.
      const std::span<const TokenId> cue =
          begin == prompt.opening_tokens ? std::span(prompt.earlier) : context.subspan(begin - cue_tokens, cue_tokens);
      std::vector<TokenId> probe;
      if (prompt.encode) {
        probe = prompt.encode(cue.empty() ? "\n\nRepeat the previous context exactly."
                                          : "\n\nRepeat the part of the previous context exactly, starting with");
      }
      probe.insert(probe.end(), cue.begin(), cue.end());
      probe.insert(probe.end(), prompt.closing.begin(), prompt.closing.end());
      probe.insert(probe.end(), context.begin() + begin, context.begin() + end);
      auto next = scores.begin();
      runner.probe(probe, [&](const Layer& layer) {
        (next++)->view({layer.heads(), -1}).slice(1, begin, end).copy_(peak_attention(layer, begin, end));
      });
    }
    return scores;
  }

 private:
  /// [heads, end − begin]. The softmax covers only the sinks, the chunk and the probe.
  at::Tensor peak_attention(const Layer& layer, int64_t begin, int64_t end) const {
    const LayerView all = layer.views().front();
    const int64_t sinks = std::min(n_sink, begin);
    const at::Tensor entries = at::arange(all.entries(), all.options().dtype(at::kLong));
    const at::Tensor chosen =
        at::cat({entries.slice(0, 0, sinks), entries.slice(0, begin, end), entries.slice(0, -layer.tokens())});
    const LayerView seen = all.subset(chosen.expand({all.heads(), -1}), 0);
    // The kernel keeps no weights in memory, but cannot scale them by query.
    if (!kvzip_plus_normalization) return seen.peak_attention().narrow(2, sinks, end - begin).amax(1);
    const at::Tensor scales = all.hidden_states().norm(2, 1, true).reciprocal();
    at::Tensor peaks = at::zeros({all.heads(), all.shape().group_size(), end - begin}, all.options());
    seen.for_attention_tiles([&](int64_t first, const at::Tensor& weights) {
      const at::Tensor own = weights.narrow(3, sinks, end - begin);
      peaks = peaks.maximum((own * scales.narrow(0, first, own.size(2))).amax(2));
    });
    return (peaks * scoring::projected_norms(all.slice(begin, end, 0), 2)).amax(1);
  }
};

}  // namespace kvpress
