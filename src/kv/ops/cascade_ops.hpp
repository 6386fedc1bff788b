#pragma once

#include <kvpress/ops/cached_heads.hpp>

// The two steps around fused attention in a cascade: making rows that it can read, and joining its results.
namespace kvpress::ops {

/// Some of one head's entries in a part of any format.
struct HeadRows {
  const CachedHeads* part;
  int64_t head;
  Segment rows;
};

/// Where entries go as plain rows of a 16-bit type, one after another, with zeros up to a whole word.
///
/// If the rows have one word more, a key's channels there add up to its bias times `bias_factor`, and a value's are 0.
/// A query with equal channels there so gets the bias as part of its dot product.
struct UnpackedRows {
  at::Tensor keys;    ///< [entries, width], contiguous
  at::Tensor values;  ///< Likewise
  float bias_factor = 1;
};

/// Attention over some of the entries that each query sees. The outputs have a 16-bit type and whole words, and a log
/// sum is that of a softmax's denominator. All are contiguous.
struct PartialAttention {
  at::Tensor own;           ///< [heads, tokens, group, width]
  at::Tensor own_log_sums;  ///< [group, heads, tokens]
  // Optional: over each of some splits of the shared entries.
  at::Tensor shared;           ///< [splits, heads, tokens, group, width]
  at::Tensor shared_log_sums;  ///< [splits, heads, tokens, group]
  at::Tensor shared_lengths;   ///< [splits, heads], int32. Where it is 0, the two above are arbitrary.
};

namespace reference {
void unpack_heads(std::span<const HeadRows> heads, const UnpackedRows& target);
/// `output` is [tokens, heads × group, dim], contiguous.
void merge_attention(const PartialAttention& partial, const at::Tensor& output);
}  // namespace reference

}  // namespace kvpress::ops
