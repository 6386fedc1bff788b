#include "session/rope_range.hpp"

#include "session/state.hpp"

namespace kvpress::detail {

void note_span_start(Session& session, int64_t opening_tokens, int64_t chunk) {
  state_of(session).cursor.fed.cut(opening_tokens, chunk);
}

bool is_in_long_range(const Session& session) { return state_of(session).cursor.long_range; }

bool outgrows_range(const Session& session, int64_t length) { return state_of(session).outgrows_range(length); }

bool has_evicted_by_steps(const Session& session) {
  if (!session.schedule().decoding) return false;
  const CacheStats stats = session.stats();
  return stats.entries < stats.entries_without_press;
}

std::optional<std::vector<FedTokens::Span>> spans_to_feed_again(const Session& session) {
  const Session::State& state = state_of(session);
  if (!state.cursor.fed.spans() || state.cursor.is_protecting() || has_evicted_by_steps(session)) return std::nullopt;
  const std::vector<FedTokens::Span>& spans = *state.cursor.fed.spans();
  const bool is_too_many =
      state.settings.traits.counts_one_span() && std::ranges::count(spans, false, &FedTokens::Span::protect) > 1;
  // A model of the user's own does not say what it feeds.
  if (is_too_many || (spans.empty() && state.cursor.tokens_seen > 0)) return std::nullopt;
  return spans;
}

Session in_long_range(const Session& session) {
  Session fresh = session.emptied();
  state_of(fresh).cursor.long_range = true;
  state_of(fresh).cursor.fed.forget_spans();
  return fresh;
}

std::vector<FedTokens::Span> choose_rope_range(Session& session, int64_t more_tokens) {
  if (!outgrows_range(session, session.tokens_seen() + more_tokens)) return {};
  std::optional<std::vector<FedTokens::Span>> spans = spans_to_feed_again(session);
  if (!spans) return {};
  session = in_long_range(session);
  return std::move(*spans);
}

}  // namespace kvpress::detail
