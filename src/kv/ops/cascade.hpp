#pragma once

#include <kvpress/ops/attention.hpp>

// Attention on tensor cores in at most two fused calls, however many sequences and parts there are. One reads what the
// sequences share, once for all their queries, and the other what each has to itself. FlashInfer calls that a cascade.
namespace kvpress::ops {

/// Below it, float16 could not carry a bias through the scale.
constexpr double least_cascade_scale = 0x1p-15;

/// As attention(), for sequences of several tokens each, with one 16-bit product_type().
///
/// A sliding window counts entries here, not positions. So it needs a lone sequence whose only part is consecutive and
/// has no bias.
at::Tensor attend_in_cascade(const at::Tensor& queries, std::span<const AttentionSequence> sequences,
                             const AttentionOptions& options);

}  // namespace kvpress::ops
