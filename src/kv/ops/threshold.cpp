#include <ATen/ATen.h>

#include "ops/checks.hpp"

namespace kvpress::ops {
namespace {

void check_lengths(std::string_view op, Heads heads, int64_t needed) {
  for (const Segment& head : heads) {
    if (head.length < needed) kvpress::detail::fail("{}: a head has {} entries, but needs {}", op, head.length, needed);
  }
}

}  // namespace

MaskedKeys masked_key_indices(const at::Tensor& scores, float threshold) {
  expect(scores.defined() && scores.dim() == 2 && scores.scalar_type() == at::kFloat, "masked_key_indices",
         "float32 scores of [heads, entries]", scores);
  return ops_for("masked_key_indices", scores).masked_key_indices(scores, threshold);
}

void evict_tail(Planes planes, Heads heads, int64_t tail, const MaskedKeys& masked) {
  const at::Tensor& indices = masked.indices;
  expect(is_dense(indices, at::kInt, 2) && indices.size(0) == std::ssize(heads) && indices.size(1) <= tail,
         "evict_tail", "int32 indices of [heads, at most the tail's length]", indices);
  expect(is_dense(masked.counts, at::kLong, 1) && masked.counts.size(0) == indices.size(0) &&
             masked.counts.device() == indices.device(),
         "evict_tail", "an int64 count for each head", masked.counts);
  check_planes("evict_tail", planes, heads, indices.device());
  check_lengths("evict_tail", heads, tail);
  ops_for("evict_tail", indices).evict_tail(planes, heads, tail, masked);
}

at::Tensor rank_of_last(const at::Tensor& scores, Heads heads) {
  expect(is_dense(scores, at::kFloat, 1), "rank_of_last", "float32 scores of [rows]", scores);
  check_heads("rank_of_last", heads, scores.size(0));
  check_lengths("rank_of_last", heads, 1);
  return ops_for("rank_of_last", scores).rank_of_last(scores, heads);
}

}  // namespace kvpress::ops
