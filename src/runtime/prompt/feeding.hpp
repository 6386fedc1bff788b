#pragma once

#include <kvpress/pipeline/pipeline.hpp>

namespace kvpress::detail {

/// `session` after an engine has fed it `spans`. By default, `options` say what room it must leave.
Session with_spans_fed(const Pipeline& pipeline, Session session, std::vector<ContextSpan> spans,
                       const CompressOptions& options, const std::optional<LaterTokens>& later = {});

}  // namespace kvpress::detail
