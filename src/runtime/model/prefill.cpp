#include "model/prefill.hpp"

#include "core/fail.hpp"
#include "model/forward.hpp"
#include "session/byte_plan.hpp"
#include "session/rope_range.hpp"

namespace kvpress::detail {
namespace {

constexpr int64_t earlier_tokens = 8;

}  // namespace

Prefill::Prefill(const Model& model, Session& session, std::span<const TokenId> tokens, PrefillOptions options,
                 bool only_paces)
    : model_(model),
      tokens_(tokens),
      options_(std::move(options)),
      chunks_are_spans_(!options_.protect && session.press() && session.press()->needs_whole_context()) {
  model.check(session, tokens);
  if (options_.chunk < 0) fail("a prefill chunk cannot have {} tokens", options_.chunk);
  if (options_.protect) session.protect_next(std::ssize(tokens));
  const bool can_bound = session.press() && session.press()->schedule().context;
  const int64_t bounding_chunk = can_bound || !only_paces ? options_.chunk : 0;
  session.announce_context(std::ssize(tokens), bounding_chunk);
  note_span_start(session, options_.prompt.opening_tokens, bounding_chunk);
}

PromptInfo Prefill::prompt_from(int64_t first) const {
  PromptInfo prompt = options_.prompt;
  if (first > prompt.opening_tokens) {
    const int64_t count = std::min(earlier_tokens, first - prompt.opening_tokens);
    prompt.earlier.assign(tokens_.begin() + first - count, tokens_.begin() + first);
  }
  prompt.opening_tokens = std::max<int64_t>(0, prompt.opening_tokens - first);
  return prompt;
}

int64_t Prefill::advance(Session& session, const PassHooks& hooks) {
  const int64_t total = std::ssize(tokens_);
  const int64_t left = total - fed_;
  int64_t count = options_.chunk > 0 ? std::min(options_.chunk, left) : left;
  if (chunks_are_spans_ && count < left) {
    // Equal chunks, as a short last one would leave the press little to choose from.
    const int64_t chunks = (left + count - 1) / count;
    count = (left + chunks - 1) / chunks;
  }
  const std::span<const TokenId> chunk = tokens_.subspan(fed_, count);
  double reported = 0;
  const auto report = [&](double part) {
    reported = (static_cast<double>(fed_) + part * static_cast<double>(count)) / static_cast<double>(total);
    options_.progress(reported);
  };
  // No one knows how many passes a press will make. The caller still hears of each layer, and so can break them off.
  const auto report_again = [&](double /*part*/) { options_.progress(reported); };
  const Progress while_pressing = options_.progress ? report_again : hooks.before_layer;
  const Progress before_layer = options_.progress ? report : hooks.before_layer;
  if (count > 0 && hooks.on_logits) {
    hooks.on_logits(Forward::alone(model_, {&session, chunk, Phase::context}, Logits::all, before_layer));
  } else if (count > 0) {
    model_.feed_context(session, chunk, before_layer);
  }
  is_done_ = count == left;
  if (chunks_are_spans_) {
    model_.finish_context(session, chunk, prompt_from(fed_), while_pressing);
  } else if (is_done_) {
    model_.finish_context(session, tokens_, options_.prompt, while_pressing);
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
  if (options.progress) hooks.before_layer = [&](double /*part*/) { options.progress(0); };
  for (const FedTokens::Span& span : choose_rope_range(session, more_tokens)) {
    if (span.is_context) {
      PrefillOptions own{.chunk = span.chunk, .prompt = options.prompt, .protect = span.protect};
      own.prompt.opening_tokens = span.opening_tokens;
      Prefill prefill(model, session, span.tokens, std::move(own));
      while (!prefill.is_done()) prefill.advance(session, hooks);
    } else {
      if (span.protect) session.protect_next(std::ssize(span.tokens));
      Forward::alone(model, {&session, span.tokens, Phase::question}, Logits::none, hooks.before_layer);
    }
    session.seal();
  }
}

}  // namespace kvpress::detail
