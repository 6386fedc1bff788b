#include "prompt/feeding.hpp"

namespace kvpress::detail {

Session with_spans_fed(const Pipeline& pipeline, Session session, std::vector<ContextSpan> spans,
                       const CompressOptions& options, const std::optional<LaterTokens>& later) {
  return generate(pipeline.model(),
                  {.session = std::move(session),
                   .options = {.max_new_tokens = 0},
                   .context = std::move(spans),
                   .prompt = pipeline.prompt_info(options.enable_thinking),
                   .prefill_chunk = options.prefill_chunk,
                   .progress = options.progress,
                   .later = later.value_or(LaterTokens{0, options.question_tokens, options.answer_tokens})})
      .session;
}

}  // namespace kvpress::detail
