#include "model/prefill.hpp"

#include "core/fail.hpp"
#include "model/forward.hpp"
#include "session/byte_plan.hpp"
#include "session/chat_bounds.hpp"
#include "session/rope_range.hpp"

namespace kvpress::detail {
namespace {

constexpr int64_t earlier_tokens = 8;

}  // namespace

Pause with_progress(const Pause& pause, const Progress& progress, const Model& model, int64_t fed, int64_t count,
                    int64_t total) {
  if (!progress) return pause;
  return [=, layers = std::ssize(model.info()->layers), begun = int64_t{0}]() mutable {
    const int64_t done = fed * layers + count * std::min(begun++, layers - 1);
    progress(static_cast<double>(done) / static_cast<double>(std::max<int64_t>(1, total * layers)));
    if (pause) pause();
  };
}

Prefill::Prefill(const Model& model, Session& session, std::span<const TokenId> tokens, PrefillOptions options,
                 Phase phase, bool only_paces)
    : model_(model),
      tokens_(tokens),
      options_(std::move(options)),
      phase_(phase),
      chunks_are_spans_(phase == Phase::context && !options_.protect && session.press() &&
                        session.press()->needs_whole_context()) {
  model.check(session, tokens);
  if (options_.chunk < 0) fail("a prefill chunk cannot have {} tokens", options_.chunk);
  if (options_.protect) session.protect_next(std::ssize(tokens));
  if (phase != Phase::context) return;
  const bool can_bound = session.press() && session.press()->schedule().context;
  const int64_t bounding_chunk = can_bound || !only_paces ? options_.chunk : 0;
  session.announce_context(std::ssize(tokens), bounding_chunk);
  note_span_start(session, options_.prompt.opening_tokens, bounding_chunk);
}

Prefill::Prefill(const Model& model, std::span<const TokenId> tokens, PrefillOptions options, int64_t fed)
    : model_(model),
      tokens_(tokens),
      options_(std::move(options)),
      phase_(Phase::context),
      chunks_are_spans_(true),
      fed_(fed) {}

PromptInfo Prefill::prompt_from(int64_t first) const {
  PromptInfo prompt = options_.prompt;
  if (first > prompt.opening_tokens) {
    const int64_t count = std::min(earlier_tokens, first - prompt.opening_tokens);
    prompt.earlier.assign(tokens_.begin() + first - count, tokens_.begin() + first);
  }
  prompt.opening_tokens = std::max<int64_t>(0, prompt.opening_tokens - first);
  return prompt;
}

int64_t Prefill::next_count(const Session& session) const {
  const int64_t left = std::ssize(tokens_) - fed_;
  if (phase_ == Phase::generated) return std::min<int64_t>(1, left);
  if (phase_ == Phase::question || left == 0) return left;
  int64_t most = options_.chunk > 0 ? std::min(options_.chunk, left) : left;
  if (!chunks_are_spans_) return most;
  if (const std::optional<ChatBounds> bounds = chat_bounds(session)) most = std::min(most, bounds->chunk);
  // Equal chunks, as a short last one would leave the press little to choose from.
  const int64_t chunks = (left + most - 1) / most;
  return (left + chunks - 1) / chunks;
}

int64_t Prefill::advance(Session& session, const PassHooks& hooks) {
  const int64_t count = next_count(session);
  const std::span<const TokenId> chunk = tokens_.subspan(fed_, count);
  const Pause pause = with_progress(hooks.pause, options_.progress, model_, fed_, count, std::ssize(tokens_));
  if (count > 0 && hooks.on_logits) {
    Forward::in_blocks(model_, {&session, chunk, phase_}, pause, hooks.on_logits);
  } else if (count > 0 && phase_ == Phase::context) {
    model_.feed_context(session, chunk, pause);
  } else if (count > 0) {
    Forward::alone(model_, {&session, chunk, phase_}, Logits::none, pause);
  }
  is_done_ = fed_ + count == std::ssize(tokens_);
  if (chunks_are_spans_) {
    model_.finish_context(session, chunk, prompt_from(fed_), pause);
  } else if (is_done_ && phase_ == Phase::context) {
    model_.finish_context(session, tokens_, options_.prompt, pause);
  }
  fed_ += count;
  if (is_done_) note_span_start(session);
  if (is_done_ && options_.progress) options_.progress(1);
  return count;
}

void reach_rope_range(const Model& model, Session& session, int64_t more_tokens, const PrefillOptions& options) {
  // What will be refused must not empty the session first.
  if (more_tokens > most_further_tokens(session)) return;
  PassHooks hooks;
  if (options.progress) hooks.pause = [&] { options.progress(0); };
  for (const FedTokens::Span& span : choose_rope_range(session, more_tokens)) {
    PrefillOptions own{.chunk = span.chunk, .prompt = options.prompt, .protect = span.protect};
    own.prompt.opening_tokens = span.opening_tokens;
    Prefill prefill(model, session, span.tokens, std::move(own), span.phase());
    while (!prefill.is_done()) prefill.advance(session, hooks);
    session.seal();
  }
}

}  // namespace kvpress::detail
