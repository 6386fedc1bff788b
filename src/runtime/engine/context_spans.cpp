#include "engine/context_spans.hpp"

namespace kvpress::detail {

int64_t token_count(std::span<const ContextSpan> spans) {
  int64_t count = 0;
  for (const ContextSpan& span : spans) count += std::ssize(span.tokens);
  return count;
}

Workload with_spans(Workload work, std::span<const ContextSpan> spans) {
  for (const ContextSpan& span : spans) work.add_span(std::ssize(span.tokens), span.protect);
  return work;
}

void check_spans(const Session& session, std::span<const ContextSpan> spans, int64_t chunk, int64_t tokens_after,
                 std::string_view what) {
  session.check_further_spans(std::ranges::count(spans, false, &ContextSpan::protect));
  const bool gains_room = session.schedule().closes_gaps && (chunk > 0 || spans.size() > 1 || tokens_after > 0);
  if (!gains_room) session.check_length(token_count(spans) + tokens_after, what);
}

Prefill begin_span(const Model& model, Session& session, const ContextSpan& span, PrefillOptions options,
                   bool only_paces) {
  session.seal();
  options.protect = span.protect;
  options.prompt.opening_tokens = span.opening_tokens;
  return {model, session, span.tokens, std::move(options), only_paces};
}

void feed_spans(const Model& model, Session& session, std::span<const ContextSpan> spans,
                const PrefillOptions& options) {
  const auto total = static_cast<double>(std::max<int64_t>(1, token_count(spans)));
  double fed = 0;
  for (const ContextSpan& span : spans) {
    const auto size = static_cast<double>(span.tokens.size());
    PrefillOptions own = options;
    if (options.progress) own.progress = [&](double part) { options.progress((fed + part * size) / total); };
    Prefill prefill = begin_span(model, session, span, std::move(own));
    while (!prefill.is_done()) prefill.advance(session);
    fed += size;
  }
}

}  // namespace kvpress::detail
