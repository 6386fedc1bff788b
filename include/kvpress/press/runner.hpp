#pragma once

#include <kvpress/press/chat_history.hpp>
#include <kvpress/press/choice.hpp>
#include <kvpress/press/scorer_press.hpp>
#include <map>
#include <span>

namespace kvpress {

/// How a context sits in its prompt, for presses that ask the model about it. All parts are optional.
struct PromptInfo {
  std::function<std::vector<TokenId>(std::string_view)> encode;
  int64_t opening_tokens = 0;    ///< The template's tokens before the context.
  std::vector<TokenId> closing;  ///< The template's tokens between a question and its answer.
  std::vector<TokenId> earlier;  ///< If the context is a later chunk of a document, the last tokens before it.
};

/// A low-rank change of a model's matrices: weight + up × down.
struct Adapter {
  struct Factors {
    at::Tensor down;  ///< [rank, in]
    at::Tensor up;    ///< [out, rank], already scaled
  };
  /// By layer and by the projection's name in checkpoints, such as "q_proj".
  std::map<std::pair<int64_t, std::string>, Factors> factors;
};

/// A further pass through the model: of tokens, or else of embeddings.
struct Pass {
  /// A trial that goes on from the context. It starts anew if its first position is the one right after the context,
  /// and else goes on from the last pass that had its `index`.
  struct Branch {
    int64_t index = 0;
    int64_t tokens = 0;
  };

  std::span<const TokenId> tokens;
  at::Tensor embeddings;  ///< [tokens, hidden]
  const Adapter* adapter = nullptr;
  /// If `logits` is given, the model puts there the float32 logits of these rows, which rise: [rows, vocab].
  std::span<const int64_t> logit_rows;
  at::Tensor* logits = nullptr;
  /// For a model that keeps state of its own, such as recurrent layers: the rows are these branches', one after
  /// another, and the context's state must stay as it is. If there are none, the rows extend the context for good.
  std::span<const Branch> branches;

  int64_t size() const { return embeddings.defined() ? embeddings.size(0) : std::ssize(tokens); }
};

/// What some probes asked of one layer, in float32. A head has a query for each token and each member of its group.
struct ProbeQueries {
  at::Tensor queries;  ///< [heads, queries, dim], after RoPE and scaled, so that a product with a key is a logit
  /// [heads, queries]: the log-sum-exp of the logits that the layer lacks: those of the query's own probe, and of the
  /// sinks if an earlier span or chunk holds them.
  at::Tensor elsewhere;
};

/// What a press gets after the whole context: all layers at once, and the model.
class Runner {
 public:
  using QueryVisitor = std::function<void(const Layer&, const ProbeQueries&)>;

  /// What the model answered to a prompt that followed the context.
  struct Continuation {
    std::vector<TokenId> prompt;
    std::vector<TokenId> answer;
    at::Tensor logits;  ///< [answer, vocab], on the CPU: those from which each token was chosen
  };

  virtual ~Runner() = default;

  /// Of the span that is being compressed: one for each entry of the layers' heads.
  virtual std::span<const TokenId> tokens() const = 0;
  /// Their positions.
  virtual TokenRange range() const = 0;
  /// If the span is a chunk, how many tokens of its document are still to come.
  virtual int64_t later_tokens() const = 0;
  virtual const PromptInfo& prompt() const = 0;
  /// Null unless the session expects a chat, and its outermost press Schedule::tends_chats.
  virtual ChatHistory* chat() = 0;
  /// The layers that may be pressed, without activations. probe() and extend() renew them.
  virtual std::span<Layer> layers() = 0;
  /// Copies of the entries in `positions` of one of layers(), in its format(): the span's, and those that are rounded.
  virtual Entries entries(const Layer& layer, TokenRange positions) = 0;

  /// Lets an engine's other requests go on, as passes do before each layer. It may throw to break the work off.
  virtual void pause() = 0;
  /// Counts `bytes` of working memory as the cache's, in place of what it was last told, until the press returns.
  /// Throws OverCacheLimit if they do not fit.
  virtual void hold(int64_t bytes) = 0;
  /// The most that the session's own limit lets it hold, if there is one.
  virtual std::optional<int64_t> spare_bytes() const = 0;

  /// Feeds `probe_tokens`, shows each of layers() to `visit` with their entries and activations, and drops them.
  virtual void probe(std::span<const TokenId> probe_tokens, const std::function<void(const Layer&)>& visit) = 0;
  /// Feeds `probes` as one batch, each right after the context and unaware of the others. `visit` gets each of layers()
  /// without the probes' entries, and with no activation but the output projection. If part of the span is `shown`,
  /// they see only that of it, and its opening. Of the rounded entries, they see only those near `shown`. So probing a
  /// text chunk by chunk takes linear time.
  virtual void probe_each(std::span<const std::vector<TokenId>> probes, TokenRange shown,
                          const QueryVisitor& visit) = 0;
  void probe_each(std::span<const std::vector<TokenId>> probes, const QueryVisitor& visit) {
    probe_each(probes, {0, range().end}, visit);
  }
  /// Feeds `pass` for good, without pressing it.
  virtual void extend(const Pass& pass) = 0;
  /// Calls `act`, during which Layer::keep() evicts nothing, and returns what it would have kept: a packed mask for
  /// each of layers(). Other edits take effect as always. It renews the layers.
  virtual std::vector<at::Tensor> rehearse(const std::function<void()>& act) = 0;

  // To try a smaller cache before taking it. Replacements come one for each of layers(). Each prompt follows the
  // context alone, and none stays.
  /// The model's greedy answers, which end with `stop` or at `most_tokens`. None if its passes give no logits.
  virtual std::vector<Continuation> continue_each(std::span<const std::vector<TokenId>> prompts, int64_t most_tokens,
                                                  std::optional<TokenId> stop) = 0;
  /// The logits that each of `known` would have with `replacements`.
  virtual std::vector<at::Tensor> logits_with(std::span<const Replacement> replacements,
                                              std::span<const Continuation> known) = 0;
  /// Puts them in place of the layers' entries.
  virtual void adopt(std::span<const Replacement> replacements) = 0;
  /// Adds to Session::choices().
  virtual void report(const Choice& choice) = 0;

  /// Keeps the best of `scores` (packed, for each of layers()) over all heads, and over all layers unless `layerwise`:
  /// on average `kept` entries a head, pins among them.
  void keep_best(std::span<const at::Tensor> scores, Pins pins, int64_t kept, bool layerwise, std::string_view source);
};

/// A press with a budget that acts once, on all layers of the whole context.
class WholeContextPress : public BudgetedPress {
 public:
  virtual void compress_context(Runner& runner, Budget wanted) const = 0;

  Schedule schedule() const override { return {.whole_context = true}; }
  void after_attention(Layer& /*layer*/) const override {}
  void compress(Layer& /*layer*/, Budget /*wanted*/) const override { refuse("it cannot compress one layer alone"); }

  void after_context(Runner& runner) const override {
    const Layer& first = runner.layers().front();
    const std::optional<Budget> wanted = target_or_warn(first);
    if (wanted && first.exceeds(*wanted)) compress_context(runner, *wanted);
  }
};

}  // namespace kvpress
