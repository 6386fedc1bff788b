#pragma once

#include <ATen/core/Tensor.h>

#include <kvpress/ops/segment.hpp>
#include <span>

// Eviction by threshold. Results have fixed shapes and stay on their device, so that no op has to wait for it.
namespace kvpress::ops {

struct MaskedKeys {
  at::Tensor indices;    ///< [heads, entries], int32. Row h begins with counts[h] rising indices; the rest is −1.
  at::Tensor counts;     ///< [heads], int64
  at::Tensor nan_found;  ///< [1], int64: not 0 if a score was NaN
};

/// The entries whose score ([heads, entries], float32) is below `threshold`.
MaskedKeys masked_key_indices(const at::Tensor& scores, float threshold);

/// Removes masked entries from each plane (contiguous [rows, ...]) in place, closing the gaps. Index 0 is the entry
/// `tail` rows before each head's end. The caller then shortens head h by masked.counts[h].
void evict_tail(std::span<const at::Tensor> planes, std::span<const Segment> heads, int64_t tail,
                const MaskedKeys& masked);

/// For each head, how many of its `scores` ([rows], float32) are higher than its last. Float32 [heads]; NaN if the last
/// score is. No head may be empty.
at::Tensor rank_of_last(const at::Tensor& scores, std::span<const Segment> heads);

}  // namespace kvpress::ops
