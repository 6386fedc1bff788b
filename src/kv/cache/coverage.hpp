#pragma once

#include <ATen/core/Tensor.h>

#include <span>

namespace kvpress::detail {

/// The tokens that a part stands for, whether or not their entries are left.
struct Coverage {
  int64_t first = 0;
  int64_t end = 0;
  int64_t tokens = 0;         ///< Fewer than end − first if a protected span lies in between.
  int64_t unbroken_tail = 0;  ///< Every head is known to end with at least this many of the tokens before `end`.
  bool consecutive = true;    ///< Until an edit may have left gaps in the positions.
};

/// Of a part that holds the entries of both.
Coverage followed_by(const Coverage& earlier, const Coverage& later);

/// `coverage` with what `positions` (packed, on the CPU) tell of gaps.
Coverage with_gaps(Coverage coverage, const at::Tensor& positions, std::span<const int64_t> lengths);

}  // namespace kvpress::detail
