#include "session/idle.hpp"

#include <fmt/format.h>

#include "session/state.hpp"

namespace kvpress::detail {
namespace {

bool is_meant_to_evict(const AnyPress& press) { return !press->target() || press->target()->as_ratio() != 0.0; }

bool has_lost_entries(const Session& session) {
  const CacheStats stats = session.stats();
  if (stats.entries < stats.entries_without_press) return true;
  if (stats.entries == stats.tokens * stats.heads) return false;
  // For a few steps, entries that have left a sliding window may stay in the room that evictions made.
  const KeptTokens kept = session.kept();
  for (size_t layer = 0; layer < kept.size(); ++layer) {
    const int64_t first_visible = session.model()->layers[layer].first_visible(stats.tokens);
    const auto is_stale = [&](const auto& head) { return !head.empty() && head.front() < first_visible; };
    if (std::ranges::any_of(kept[layer], is_stale)) return true;
  }
  return false;
}

}  // namespace

void warn_if_context_untouched(Session& session) {
  Session::State& state = state_of(session);
  // A press that has warned has given its own reason, and one that acts later still may evict.
  if (!state.settings.traits.schedule.context || state.settings.traits.schedule.decoding ||
      state.remarks.press_has_warned)
    return;
  if (state.cursor.tokens_seen == 0 || !is_meant_to_evict(state.settings.press) || !state.remarks.choices.empty())
    return;
  // A chat has yet to grow, and a limit asks for no eviction that is not needed.
  if (state.settings.is_chat && (state.settings.traits.bounds_all_spans() || state.settings.tends_chat())) return;
  if (state.settings.limit_chose_budget) return;
  const std::string opening = fmt::format("{} evicted nothing from a context", state.settings.press->press_name());
  // It may have been said of an earlier part of this one.
  std::erase_if(state.remarks.warnings, [&](const std::string& warning) { return warning.starts_with(opening); });
  const CacheStats stats = session.stats();
  if (stats.entries < stats.entries_without_press) return;
  const bool slides = stats.entries < stats.tokens * stats.heads;
  state.remarks.warn(opening + (slides ? ", beyond what the model's sliding window drops by itself"
                                       : ": its budget, window or threshold let all of it stay"));
}

void warn_if_answer_untouched(Session& session) {
  Session::State& state = state_of(session);
  if (!state.settings.traits.schedule.decoding && !state.settings.traits.schedule.question) return;
  if (state.settings.is_chat && state.settings.traits.schedule.decoding) return;
  if (!is_meant_to_evict(state.settings.press) || has_lost_entries(session)) return;
  state.remarks.warn(fmt::format("{} had evicted nothing by the end of an answer", state.settings.press->press_name()));
}

}  // namespace kvpress::detail
