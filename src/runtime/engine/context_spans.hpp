#pragma once

#include <kvpress/engine/generation.hpp>

#include "session/byte_plan.hpp"

namespace kvpress::detail {

int64_t token_count(std::span<const ContextSpan> spans);
int64_t protected_token_count(std::span<const ContextSpan> spans);

/// `work` with `spans` as its context.
Workload with_spans(Workload work, std::span<const ContextSpan> spans);

/// Throws before any of `spans` is fed if the model's length or the press's budget would stop a later one.
void check_spans(const Session& session, std::span<const ContextSpan> spans, int64_t chunk, int64_t tokens_after);

}  // namespace kvpress::detail
