#pragma once

#include <kvpress/engine/detail/scheduler.hpp>
#include <kvpress/engine/engine.hpp>

#include "engine/answer_text.hpp"
#include "engine/context_spans.hpp"
#include "engine/prefix_store.hpp"
#include "engine/sampler.hpp"
#include "model/forward.hpp"
#include "model/prefill.hpp"
#include "session/fed_tokens.hpp"

namespace kvpress::detail {

/// One request on its way through an engine: its context span by span, its question, and then a token at a time.
class Sequence {
 public:
  /// Throws if the request is not valid. `model` must outlive this.
  Sequence(const Model& model, GenerationRequest request, int64_t default_chunk);
  Sequence(const Sequence&) = delete;
  Sequence& operator=(const Sequence&) = delete;

  bool wants_cancel() const { return request_.options.cancel.stop_requested(); }
  bool is_finished() const { return is_finished_; }
  int64_t prompt_tokens_left() const;

  /// What the rest of its work needs, if it goes on from what `store` has now. Only after a sealed span.
  Scheduler::Demand demand(PrefixStore& store) const;
  /// Lowers that, if the request lets its answer be cut off. Returns whether it did.
  bool reserve_less();
  /// From now on it neither takes nor stores any. Returns whether that is new.
  bool do_without_prefixes() { return std::exchange(settings_, std::nullopt).has_value(); }
  /// Goes on from what `store` has.
  void take_prefix(PrefixStore& store);
  /// Looks for a longer prefix in the store's folder. If reading it keeps `demand` within `limit` (0 for none), it adds
  /// what that takes, and deducts its tokens.
  void plan_load(PrefixStore& store, int64_t limit, Scheduler::Demand& demand);
  /// Goes on from that prefix, if there was one and it is sound.
  bool load_prefix(PrefixFolder& folder);
  /// Until it is finished, its cache grows only as far as `grant` agrees.
  using Grant = Session::Grant;
  void set_grant(Grant grant);
  int64_t cache_bytes() const;
  std::vector<SharedBlock> blocks() const;

  /// What advance_prompt() has done.
  struct Advance {
    int64_t tokens = 0;
    bool sealed_span = false;    ///< Or a chunk that was pressed as one
    std::optional<Event> token;  ///< The answer's first, after the question's last chunk.
  };
  /// Feeds a chunk of the context or of the question, or takes spans from `store`.
  Advance advance_prompt(PrefixStore& store, const Pause& pause);
  /// Offers what is sealed to `store`.
  void store_prefix(PrefixStore& store) const;

  /// Takes the memory for one more token, and returns what to feed. Without the memory, the answer ends here.
  std::optional<Model::Feed> prepare_token();
  /// How the next token is to be chosen. Call it once for each.
  TokenRequest token_request();
  /// The event lacks its request's id.
  Event accept(const NextToken& next);
  void add_decode_seconds(double seconds) { answer_.decode_seconds += seconds; }

  void cancel();
  /// Its last event, likewise.
  Event finish();

 private:
  Session& session() { return answer_.session; }
  const Session& session() const { return answer_.session; }
  std::span<const ContextSpan> spans_left() const { return std::span(request_.context).subspan(fed_.spans); }
  void check_request() const;
  void put_first(std::span<const FedTokens::Span> spans);
  void penalise_prompt();
  std::optional<PrefixStore::Hit> find_prefix(PrefixStore& store) const;
  Workload workload(std::span<const ContextSpan> spans) const;
  void go_on_from(PrefixStore::Hit hit);
  void begin_span(const Pause& pause);
  Advance advance_question(const PassHooks& hooks);
  void cut_off(const std::string& reason);

  // For an answer that outgrows LongRoPE's short range.
  bool starts_over_at(int64_t length) const;
  int64_t bytes_to_start_over() const;
  /// Makes the prompt and the answer so far a new prompt, in the long range.
  void start_over();

  const Model& model_;
  GenerationRequest request_;
  Answer answer_;
  Sampler sampler_;
  std::optional<AnswerText> text_;
  int64_t chunk_;
  Grant grant_;
  /// The cache has gone without bytes that it asked for. It may then have skipped a join or a rounding.
  bool was_denied_ = false;
  /// Set if it starts from an empty session, which is what stored prefixes start from.
  std::optional<PrefixStore::Settings> settings_;
  std::optional<PrefixFolder::Found> to_load_;
  /// The request's own, which a stored prefix must not pass on to others.
  std::vector<std::string> warnings_;

  bool can_start_over_ = false;  ///< The request's context then starts with what its session held.
  PrefixStore::Extent fed_;
  std::optional<Prefill> span_;
  int64_t question_tokens_fed_ = 0;
  bool is_finished_ = false;
};

}  // namespace kvpress::detail
