#pragma once

#include <ATen/core/Tensor.h>

#include <algorithm>
#include <limits>

namespace kvpress {

/// What a step feeds. The caller states it; nothing guesses it from a length.
enum class Phase { context, question, generated };

/// What an attention module hands over for the tokens of one step. The last dimensions are contiguous.
struct Activations {
  at::Tensor queries;            ///< [tokens, query heads, dim], after RoPE
  at::Tensor keys;               ///< [tokens, kv heads, dim], after RoPE
  at::Tensor values;             ///< [tokens, kv heads, dim]
  at::Tensor hidden_states;      ///< [tokens, hidden]: the module's input. Only if the press needs it.
  at::Tensor output_projection;  ///< [hidden, query heads × dim]. Only if the press needs it.
};

/// What a press reads besides the cache. It gets exactly this, and reading more is an error.
struct Needs {
  static constexpr int64_t all = std::numeric_limits<int32_t>::max();

  int64_t queries = 0;        ///< Of this many recent tokens, or as many as there are.
  int64_t hidden_states = 0;  ///< Likewise.
  bool output_projection = false;
  /// The activations of each entry's own token, which exist only while a whole context is fed at once.
  bool every_token = false;
  /// A score depends on its own entry alone and never changes, so each entry can be scored once, as it enters.
  bool entrywise = false;
  /// A token's scores are averaged over the heads that hold it.
  bool same_for_all_heads = false;
  /// Set by include(): an inner scorer is entrywise, and reads the activations of each entry as it enters.
  bool scores_entering = false;
  /// The scorer keeps a value for each entry, which Scorer::update() renews after every step.
  bool tally = false;
  /// Set by include(): an inner scorer keeps a tally.
  bool inner_tally = false;

  /// What a wrapper needs on behalf of `inner`. An entrywise scorer needs activations only as entries come in.
  void include(const Needs& inner) {
    queries = std::max(queries, inner.queries);
    hidden_states =
        std::max(hidden_states, inner.entrywise ? std::min<int64_t>(inner.hidden_states, 1) : inner.hidden_states);
    output_projection = output_projection || inner.output_projection;
    every_token = every_token || inner.every_token;
    scores_entering = scores_entering || inner.reads_each_entry();
    inner_tally = inner_tally || inner.has_tally();
  }

  /// What a wrapper needs that shows an inner scorer slices of the context, each with the activations of its own end.
  Needs for_slices() const {
    Needs sliced = *this;
    if (queries > 0) sliced.queries = all;
    if (hidden_states > 0) sliced.hidden_states = all;
    return sliced;
  }

  /// For how many of a step's last tokens the press gets these activations.
  int64_t step_queries() const { return has_tally() || (queries > 0 && reads_each_entry()) ? all : queries; }
  int64_t step_hidden_states() const {
    return hidden_states > 0 && (has_tally() || reads_each_entry()) ? all : hidden_states;
  }
  bool has_tally() const { return tally || inner_tally; }
  bool reads_each_entry() const { return scores_entering || (entrywise && queries + hidden_states > 0); }
};

/// When a press changes the cache.
struct Schedule {
  bool context = true;         ///< While or after the context is fed.
  bool whole_context = false;  ///< It needs all layers of the whole context at once, and acts in after_context().
  bool question = false;       ///< Once, guided by the question.
  bool decoding = false;       ///< As the question and the answer are fed.
  /// It judges entries again as later ones come, as a window does, so it is shown the earlier spans of a context too.
  bool revisits = false;
  /// It calls editing::renumber(), so a sequence may go on past the model's maximum length.
  bool closes_gaps = false;
  /// While decoding, it cuts the cache back to its target at least once in this many steps. 0 promises nothing.
  int64_t interval = 0;
  /// It has no budget of entries, but makes a long span's bytes this many times fewer.
  double shrink = 1;
  /// Through Runner::hold(), it takes about this many times a span's keys and values in 16 bits, and at most as much as
  /// those of `most_working_tokens`.
  double working_copies = 0;
  int64_t most_working_tokens = Needs::all;
  /// Through Runner::chat(), it presses short turns together, and keeps a chat of any length within a cache limit.
  bool tends_chats = false;
};

}  // namespace kvpress
