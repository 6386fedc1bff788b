#include "engine/context_spans.hpp"

namespace kvpress::detail {

int64_t token_count(std::span<const ContextSpan> spans) {
  int64_t count = 0;
  for (const ContextSpan& span : spans) count += std::ssize(span.tokens);
  return count;
}

int64_t protected_token_count(std::span<const ContextSpan> spans) { return with_spans({}, spans).protected_tokens; }

Workload with_spans(Workload work, std::span<const ContextSpan> spans) {
  for (const ContextSpan& span : spans) {
    if (span.phase == Phase::context) work.add_span(std::ssize(span.tokens), span.protect);
    if (span.phase == Phase::question) work.question_tokens += std::ssize(span.tokens);
    if (span.phase == Phase::generated) work.new_tokens = std::max(work.new_tokens, std::ssize(span.tokens));
  }
  return work;
}

void check_spans(const Session& session, std::span<const ContextSpan> spans, int64_t chunk, int64_t tokens_after) {
  const auto is_pressed = [](const ContextSpan& span) { return span.phase == Phase::context && !span.protect; };
  session.check_further_spans(std::ranges::count_if(spans, is_pressed));
  const bool gains_room = session.schedule().closes_gaps && (chunk > 0 || spans.size() > 1 || tokens_after > 0);
  if (!gains_room) session.check_length(token_count(spans) + tokens_after);
}

}  // namespace kvpress::detail
