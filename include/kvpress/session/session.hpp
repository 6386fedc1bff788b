#pragma once

#include <filesystem>
#include <kvpress/cache/shared_block.hpp>
#include <kvpress/press/base_press.hpp>
#include <kvpress/press/choice.hpp>
#include <kvpress/press/runner.hpp>

namespace kvpress {

class Step;
namespace detail {
struct SessionAccess;
}

/// A point where long work lets others go on. It may run the model on other sessions, or throw to break the work off.
using Pause = std::function<void()>;

struct SessionOptions {
  /// By default, the model's type. In a quantized cache the first and the newest tokens keep the model's type.
  std::optional<RowType> cache_type;
  /// Makes the first tokens, such as a prompt, a protected span as by Session::protect_next(). Unlike that one, it need
  /// not be fed whole, and a step may pass its end.
  int64_t protected_tokens = 0;
  /// For presses that draw random numbers.
  uint64_t seed = 0;
  /// If given, the context's activations are kept as far as this says, for fork_with().
  std::optional<Needs> record;
  /// If not 0, CacheStats::peak_bytes never passes it: what would, throws OverCacheLimit. Pipeline, Conversation and
  /// Engine choose the chunk and the press's budget so that it need not.
  int64_t cache_limit = 0;
  /// Gives values another width than the keys, which `cache_type` then is for. Both must be quantized.
  std::optional<RowType> value_type;
};

struct CacheStats {
  int64_t tokens = 0;                 ///< Seen
  int64_t entries = 0;                ///< Over all layers and heads
  int64_t heads = 0;                  ///< Over all layers
  int64_t bytes = 0;                  ///< Allocated, with slack and bookkeeping
  int64_t uncompressed_bytes = 0;     ///< Of every token's keys and values in the model's type
  int64_t peak_bytes = 0;             ///< With what a press held while it worked
  int64_t press_state_bytes = 0;      ///< Buffered queries and the like, which `bytes` leaves out
  int64_t entries_without_press = 0;  ///< One for each token and head, less what sliding windows leave behind
  int64_t shared_bytes = 0;           ///< The part of `bytes` that it has from the session that it was forked from

  double entries_per_head() const { return static_cast<double>(entries) / static_cast<double>(heads); }
  /// The fraction of entries that is gone.
  double compression_ratio() const { return tokens == 0 ? 0 : 1 - entries_per_head() / static_cast<double>(tokens); }
};

/// kept[layer][head] lists token indices in rising order.
using KeptTokens = std::vector<std::vector<std::vector<int32_t>>>;

/// A layer's entries for a module that keeps a dense cache.
struct DenseLayer {
  at::Tensor keys;       ///< [heads, entries, dim], in the model's type
  at::Tensor values;     ///< Likewise
  at::Tensor positions;  ///< [heads, entries], int64
};

/// One sequence: its cache, its press and the press's state. Several threads may read or fork a session at once.
///
/// Its tokens come in spans, such as a system prompt, a document or a turn. A span that is complete is sealed, and
/// forks share it. What follows goes into a tail, which each fork has to itself.
class Session {
 public:
  /// Runs the model once over `pass`, calling `step` in every layer but leaving it unfinished. `auto` needs
  /// Pass::logits to measure its loss.
  using Forward = std::function<void(Step& step, const Pass& pass)>;

  explicit Session(std::shared_ptr<const ModelInfo> model, const AnyPress& press = {},
                   const SessionOptions& options = {});
  Session(Session&&) noexcept;
  Session& operator=(Session&&) noexcept;
  ~Session();

  /// An independent copy, which costs a copy of the tail.
  Session fork() const;
  /// What feeding the context under `press` would have given, short of finish_context(). This session must have no
  /// press, and must have been fed one step of context with SessionOptions::record covering the press's needs.
  Session fork_with(const AnyPress& press) const;
  /// Likewise, as if SessionOptions had had these types. Throws if they would have changed the recorded prefill, as
  /// another floating type does. A quantized one does not.
  Session fork_with(const AnyPress& press, std::optional<RowType> cache_type, std::optional<RowType> value_type) const;
  /// A session with the same settings and warnings, which has been fed nothing.
  Session emptied() const;

  /// Says that a context of `tokens` more follows, in steps of `chunk` (0 for one step). Throws at once if the model or
  /// the press cannot take it. Optional for one step. A press that needs_whole_context() takes each chunk as a span,
  /// with its share of a budget, so call finish_context() after each.
  void announce_context(int64_t tokens, int64_t chunk = 0);
  /// Says that the context, `tokens`, is complete. Presses whose schedule is `whole_context` need it. It warns if the
  /// press has evicted nothing. From here on, forks share the context. A press takes the `pause` between its passes.
  /// With no tokens, it presses the turns of a chat that still wait, which a protected span would leave exact for good.
  void finish_context(std::span<const TokenId> tokens, const Forward& forward, const PromptInfo& prompt = {},
                      const Pause& pause = {});

  /// Ends the span that is being fed. A ratio is then done with it, and applies to later tokens alone; a budget and a
  /// decoding press may still evict from it.
  void seal();
  /// Ends the span too, and makes the next `tokens` a protected one: no press evicts them, they do not count against a
  /// budget, and they are not quantized. A step may not pass their end.
  void protect_next(int64_t tokens);
  /// Ends a protected span where it has come to.
  void end_protection();
  /// Protects all that has been fed and is left.
  void protect_all();
  /// Replaces SessionOptions::cache_limit. Throws OverCacheLimit if the cache takes more already.
  void set_cache_limit(int64_t bytes);
  /// Says that more spans will come, and many of them short. A press that has little to do on one then does not warn,
  /// and `auto` presses them together.
  void expect_chat();

  const std::shared_ptr<const ModelInfo>& model() const;
  const AnyPress& press() const;
  const SessionOptions& options() const;
  /// Of the press together with all that it wraps. Without a press, it names no phase.
  Schedule schedule() const;
  /// Whether older entries are rounded to SessionOptions::cache_type.
  bool is_quantized() const;
  /// Whether some tokens of protect_next() have yet to be fed.
  bool is_protecting() const;
  /// The position of the next token.
  int64_t tokens_seen() const;
  /// The ids that steps were told to remember, each once, in rising order.
  std::vector<TokenId> distinct_tokens() const;
  /// The tokens that can be fed before the model's maximum length. A press that closes gaps gains room as it evicts.
  int64_t room() const;
  CacheStats stats() const;
  KeptTokens kept() const;
  double compress_seconds() const;
  /// What the press `auto` has made of each document and turn, oldest first. Forks inherit them.
  const std::vector<Choice>& choices() const;
  /// What may make a result other than the user expects. Forks inherit them.
  const std::vector<std::string>& warnings() const;
  /// Adds to warnings(), unless it is there.
  void warn(const std::string& message);
  /// Returns warnings(), and forgets them.
  std::vector<std::string> take_warnings();

  /// Throws if the layer's heads differ in length, or its entries have logit biases.
  DenseLayer dense(int64_t layer) const;
  /// [2, evicted], int64: the head and the token index of each entry that is gone. Throws if there are logit biases.
  at::Tensor masked_key_indices(int64_t layer) const;

  /// Writes a safetensors file atomically; a new one is for its owner alone. `notes` come back from load().
  void save(const std::filesystem::path& file, const std::map<std::string, std::string>& notes = {}) const;
  /// Refuses a damaged file or another model's. `make_press` gets the saved spec, and gives the press to go on with.
  static Session load(const std::filesystem::path& file, std::shared_ptr<const ModelInfo> model,
                      const std::function<AnyPress(const std::string& spec)>& make_press,
                      std::map<std::string, std::string>* notes = nullptr);

  // For an engine, which feeds many sessions within one limit, and starts them from stored prefixes.

  /// Throws unless there is room() for `tokens` more. The message calls them `what`.
  void check_length(int64_t tokens, std::string_view what = "the input") const;
  /// Throws if the press has a budget that it could not keep with `count` more spans to press.
  void check_further_spans(int64_t count) const;
  /// Takes the memory for a step of one generated token. If that throws OverCacheLimit, the session stays usable.
  void reserve_token();

  /// Decides whether a cache may take `total_bytes`, of which `blocks` may be other sessions' too.
  using Grant = std::function<bool(int64_t total_bytes, std::span<const SharedBlock> blocks)>;
  /// From now on `grant`, unless it is empty, must agree to each allocation. Forks do not inherit it.
  void set_grant(Grant grant);
  /// Whether the limit and the grant would allow `bytes` more.
  bool affords(int64_t bytes) const;
  /// CacheStats::bytes, without counting the rest.
  int64_t bytes() const;
  /// All that a fork would share.
  std::vector<SharedBlock> shared_blocks() const;

  /// Equal for sessions of one model that make the same of the same spans. Prefix folders store it.
  std::string settings_key() const;
  /// Takes what `prefix` holds in place of its own, but keeps its settings, and drops its grant. Throws if the two
  /// differ in model or cache type.
  void go_on_from(Session prefix);

  struct State;

 private:
  friend class Step;
  friend struct detail::SessionAccess;
  explicit Session(std::shared_ptr<State> state);
  /// Throws if the session was moved from, or if a step on it failed or is under way.
  State& usable() const;

  std::shared_ptr<State> state_;  // A step under way holds it too.
};

}  // namespace kvpress
