#pragma once

#include <kvpress/model/model.hpp>

namespace kvpress::detail {

/// What an engine may ask of the passes over a prompt.
struct PassHooks {
  Pause pause;  ///< Also in the passes that a press makes
  /// Gets the logits of all the tokens that were fed, a few at a time: [tokens, vocab].
  std::function<void(const at::Tensor&)> on_logits;
};

/// A pause that first tells `progress` how far a pass over `count` tokens has come, after `fed` of `total`. No one
/// knows how many passes a press will then make, so the progress stands still in them.
Pause with_progress(const Pause& pause, const Progress& progress, const Model& model, int64_t fed, int64_t count,
                    int64_t total);

/// Feeds one span a pass at a time, so that other work can come in between.
class Prefill {
 public:
  /// Announces a context to `session`. `model` and `tokens` must outlive this. With `only_paces`, the chunk is not
  /// meant to bound the cache, so no one is warned if it does not. A question is one pass, and an answer one for each
  /// token.
  Prefill(const Model& model, Session& session, std::span<const TokenId> tokens, PrefillOptions options,
          Phase phase = Phase::context, bool only_paces = false);
  /// For a fork of a session that another Prefill of the same span has fed so many tokens, if chunks_are_spans().
  Prefill(const Model& model, std::span<const TokenId> tokens, PrefillOptions options, int64_t fed);

  bool is_done() const { return is_done_; }
  /// Whether each chunk is pressed and sealed on its own, so that a fork between two costs nothing.
  bool chunks_are_spans() const { return chunks_are_spans_; }
  /// Feeds the next chunk, and finishes the context after the last. Returns the number of tokens fed.
  int64_t advance(Session& session, const PassHooks& hooks = {});

 private:
  /// How a chunk that is compressed on its own sits in the prompt.
  PromptInfo prompt_from(int64_t first) const;
  int64_t next_count(const Session& session) const;

  const Model& model_;
  std::span<const TokenId> tokens_;
  PrefillOptions options_;
  Phase phase_;
  bool chunks_are_spans_;
  int64_t fed_ = 0;
  bool is_done_ = false;
};

/// For a session whose prompt has `more_tokens` to come. If they take it into LongRoPE's long range, what it holds is
/// fed again there, as it was before. `options` give the prompt's information, and hear of the progress.
void reach_rope_range(const Model& model, Session& session, int64_t more_tokens, const PrefillOptions& options);

}  // namespace kvpress::detail
