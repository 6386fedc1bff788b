#pragma once

#include <kvpress/pipeline/pipeline.hpp>

namespace kvpress::detail {

/// `session` after an engine has fed it `spans`, with the room that `options` leave for a question and its answer.
Session with_spans_fed(const Pipeline& pipeline, Session session, std::vector<ContextSpan> spans,
                       const CompressOptions& options);

}  // namespace kvpress::detail
