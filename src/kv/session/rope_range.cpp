#include "session/rope_range.hpp"

#include "session/state.hpp"

namespace kvpress::detail {

bool has_evicted_by_steps(const Session& session) {
  if (!state_of(session).traits.schedule.decoding) return false;
  const CacheStats stats = session.stats();
  return stats.entries < stats.entries_without_press;
}

std::optional<std::vector<FedTokens::Span>> spans_to_feed_again(const Session& session) {
  const Session::State& state = state_of(session);
  if (!state.fed.spans() || state.is_protecting() || has_evicted_by_steps(session)) return std::nullopt;
  const std::vector<FedTokens::Span>& spans = *state.fed.spans();
  const bool is_too_many =
      state.traits.counts_one_span() && std::ranges::count(spans, false, &FedTokens::Span::protect) > 1;
  // A model of the user's own does not say what it feeds.
  if (is_too_many || (spans.empty() && state.tokens_seen > 0)) return std::nullopt;
  return spans;
}

Session in_long_range(const Session& session) {
  Session fresh = emptied(session);
  state_of(fresh).long_range = true;
  state_of(fresh).fed.forget_spans();
  return fresh;
}

std::vector<FedTokens::Span> choose_rope_range(Session& session, int64_t more_tokens) {
  if (!state_of(session).outgrows_range(session.tokens_seen() + more_tokens)) return {};
  std::optional<std::vector<FedTokens::Span>> spans = spans_to_feed_again(session);
  if (!spans) return {};
  session = in_long_range(session);
  return std::move(*spans);
}

}  // namespace kvpress::detail
