#pragma once

#include <ATen/core/Tensor.h>

#include <kvpress/ops/segment.hpp>
#include <span>
#include <vector>

// What decoding presses do to one layer of many sequences, in one launch each. All sequences have the same heads.
namespace kvpress::ops {

/// Some rows of each head, in a float32 column.
struct ColumnRows {
  at::Tensor column;
  std::vector<Segment> heads;
};

/// Writes `values` (float32 [sequences, heads], contiguous) to each head's last row.
void write_newest(std::span<const ColumnRows> tails, const at::Tensor& values);

/// A sequence's scores in all its parts. The last holds the newest entry of every head.
using ScoredSequence = std::vector<ColumnRows>;

/// As rank_of_last(): float32 [sequences, heads].
at::Tensor rank_of_newest(std::span<const ScoredSequence> sequences);

/// A part whose heads each lose the entry `tail` rows before their end, if its score is below `threshold`.
struct JudgedTail {
  std::span<const at::Tensor> planes;
  std::span<const Segment> heads;
  int64_t tail = 1;
  float threshold = 0;
};

/// As evict_tail(), for `scores` of float32 [sequences, heads], contiguous. Returns int64 [sequences, 1 + heads]:
/// whether one of the sequence's scores was NaN, and then by how much the caller must shorten each head.
at::Tensor evict_judged(std::span<const JudgedTail> tails, const at::Tensor& scores);

namespace reference {
void write_newest(std::span<const ColumnRows> tails, const at::Tensor& values);
at::Tensor rank_of_newest(std::span<const ScoredSequence> sequences);
at::Tensor evict_judged(std::span<const JudgedTail> tails, const at::Tensor& scores);
}  // namespace reference

}  // namespace kvpress::ops
