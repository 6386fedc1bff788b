#pragma once

#include <ATen/core/Tensor.h>

#include <kvpress/ops/cached_heads.hpp>
#include <span>

namespace kvpress::ops {

struct AttentionOptions {
  double scale = 1;            ///< Multiplies every query · key.
  int64_t sliding_window = 0;  ///< A query at position p sees positions above p − sliding_window; 0 for no limit.
};

/// What one sequence of a batch attends to: its own open part, and any number of sealed ones that others may share.
struct AttentionSequence {
  CachedHeads cache;   ///< The open part.
  int64_t tokens = 1;  ///< This sequence's rows of the queries. They belong to the last `tokens` entries of each head.
  /// Parts whose entries all precede the queries, with the heads and dim of `cache`. Each has its own format, and its
  /// heads may be empty. They are in no order: their positions may interleave with each other's and with `cache`'s.
  std::span<const CachedHeads> sealed;
};

/// Causal attention over heads of unequal length, for a batch of sequences. One softmax spans all parts of a head.
///
/// `queries` is [all sequences' tokens, query heads, dim] with its last dimension contiguous; query head q reads cache
/// head q / (query heads / cache heads). Returns a contiguous tensor of the queries' shape and type. The CPU kernel
/// takes float32 queries, and its result for a sequence depends neither on the others nor on the thread count.
at::Tensor attention(const at::Tensor& queries, std::span<const AttentionSequence> sequences,
                     const AttentionOptions& options);

/// The attention weight that each key receives, summed over the queries: float32 [query heads per cache head, entries],
/// with the heads' entries one after another.
///
/// `queries` is [tokens, query heads, dim], at consecutive positions from `first_position`. A query sees the keys up to
/// its own position, and gives nothing if there is none. Works in tiles: memory does not grow with tokens × keys.
at::Tensor received_attention(const at::Tensor& queries, int64_t first_position, const CachedHeads& cache,
                              const AttentionOptions& options);

/// The same with the highest weight that any query gives a key, in place of the sum.
at::Tensor peak_attention(const at::Tensor& queries, int64_t first_position, const CachedHeads& cache,
                          const AttentionOptions& options);

}  // namespace kvpress::ops
