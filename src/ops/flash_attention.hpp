#pragma once

#include <kvpress/ops/attention.hpp>

namespace kvpress::ops {

/// One sequence's attention by ATen's flash attention, with a call for each part. Returns [tokens, heads, group, dim].
///
/// All parts must have a 16-bit type and no bias. A sliding window counts entries, not positions, so with one the open
/// part must be consecutive and the only part.
at::Tensor attend_flash(const at::Tensor& queries, const AttentionSequence& sequence, const AttentionOptions& options);

}  // namespace kvpress::ops
