#pragma once

#include <ATen/ATen.h>

#include <kvpress/core/rope.hpp>

namespace kvpress::detail {

/// For each channel of `vectors` ([..., dim]), the length of its RoPE pair, or its own size if RoPE leaves it alone.
inline at::Tensor pair_lengths(const Rope& rope, const at::Tensor& vectors) {
  const int64_t pairs = rope.frequencies().size(0);
  const at::Tensor lengths = at::hypot(vectors.slice(-1, 0, pairs), vectors.slice(-1, pairs, 2 * pairs));
  return at::cat({lengths, lengths, vectors.slice(-1, 2 * pairs).abs()}, -1);
}

}  // namespace kvpress::detail
