#include "session/chat_bounds.hpp"

#include "session/state.hpp"

namespace kvpress::detail {

std::optional<ChatBounds> chat_bounds(const Session::State& state, int64_t protected_tokens) {
  constexpr int64_t least_chunk = 8;
  constexpr int64_t most_chunk = 1024;
  // A chunk, the turns that have waited for it, the working memory for both, and what is left of them.
  constexpr int64_t chunks_at_the_peak = 8;
  int64_t free_bytes = state.settings.options.cache_limit;
  if (free_bytes == 0 || !state.settings.tends_chat()) return std::nullopt;
  int64_t token_bytes = 0;
  for (const SessionLayer& layer : state.layers) {
    const int64_t own = layer.heads() * CachePart::bytes_per_row(layer.exact_format(), 0);
    token_bytes += own;
    if (layer.is_pressed()) {
      free_bytes -=
          layer.cache.exact_bytes(Hold::fixed) + layer.cache.exact_bytes(Hold::pressed) + own * protected_tokens;
    } else {
      free_bytes -= own * std::min(state.cursor.tokens_seen + protected_tokens, 2 * layer.info().sliding_window);
    }
  }
  const int64_t chunk = std::clamp(free_bytes / token_bytes / (2 * chunks_at_the_peak), least_chunk, most_chunk);
  const int64_t reserved_tokens = chunks_at_the_peak * chunk + CachePart::least_slack;  // The slack is the reply's.
  const int64_t reserved_bytes = std::max(reserved_tokens * token_bytes, free_bytes / 4);
  return ChatBounds{.chunk = chunk, .question = 3 * chunk, .pressed_bytes = free_bytes - reserved_bytes};
}

std::optional<ChatBounds> chat_bounds(const Session& session, int64_t protected_tokens) {
  return chat_bounds(state_of(session), protected_tokens);
}

bool has_waiting_turns(const Session& session) { return !state_of(session).cursor.waiting.empty(); }

}  // namespace kvpress::detail
