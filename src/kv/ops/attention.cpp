#include <ATen/ATen.h>

#include "ops/checks.hpp"
#include "ops/cuda/ops.hpp"
#include "ops/gpu_attention.hpp"

namespace kvpress::ops {
namespace {

void check_queries(std::string_view op, const at::Tensor& queries, const CachedHeads& cache) {
  expect(is_heads(queries), op, "queries of [tokens, heads, dim]", queries);
  check_cache(op, cache, queries.device());
  expect(queries.size(2) == cache.format.dim && queries.size(1) > 0 && queries.size(1) % std::ssize(cache.heads) == 0,
         op, "queries with the cache's dim and a multiple of its heads", queries);
}

void check_bias(const CachedHeads& part) {
  expect(!part.bias.defined() || (is_dense(part.bias, at::kFloat, 1) && part.bias.size(0) == part.positions.size(0) &&
                                  part.bias.device() == part.positions.device()),
         "attention", "a float32 bias for each row, on the inputs' device", part.bias);
}

void check_sequence(const at::Tensor& queries, const AttentionSequence& sequence) {
  const CachedHeads& open = sequence.cache;
  check_queries("attention", queries, open);
  check_bias(open);
  if (sequence.tokens < 1 || std::ranges::min(open.heads, {}, &Segment::length).length < sequence.tokens) {
    kvpress::detail::fail("attention: every head must end with the entries of the sequence's {} queries",
                          sequence.tokens);
  }
  for (const CachedHeads& part : sequence.sealed) {
    if (part.heads.size() != open.heads.size() || part.format.dim != open.format.dim) {
      kvpress::detail::fail("attention: a sealed part has {} heads of dim {}, but the open part has {} of dim {}",
                            part.heads.size(), part.format.dim, open.heads.size(), open.format.dim);
    }
    check_sealed("attention", part, queries.device());
    check_bias(part);
  }
}

at::Tensor gather_attention(std::string_view op, const at::Tensor& queries, int64_t first_position,
                            const CachedHeads& cache, const AttentionOptions& options, Gather gather) {
  check_queries(op, queries, cache);
  const bool fit = !queries.is_cpu() || is_cpu_float(queries);
  return ops_for(op, queries, fit).received_attention(queries, first_position, cache, options, gather);
}

}  // namespace

at::Tensor attention(const at::Tensor& queries, std::span<const AttentionSequence> sequences,
                     const AttentionOptions& options) {
  int64_t tokens = 0;
  for (const AttentionSequence& sequence : sequences) {
    check_sequence(queries, sequence);
    if (sequence.cache.heads.size() != sequences[0].cache.heads.size()) {
      kvpress::detail::fail("attention: the caches of a batch must have the same heads");
    }
    tokens += sequence.tokens;
  }
  expect(tokens > 0 && queries.size(0) == tokens, "attention", "a query for each of the sequences' tokens", queries);
  if (cuda::serves(queries) && use_kernel("attention", queries.size(2) <= cuda::backend()->max_head_dim))
    return gpu_attention(queries, sequences, options);
  return ops_for("attention", queries, is_cpu_float(queries)).attention(queries, sequences, options);
}

at::Tensor received_attention(const at::Tensor& queries, int64_t first_position, const CachedHeads& cache,
                              const AttentionOptions& options) {
  return gather_attention("received_attention", queries, first_position, cache, options, Gather::sum);
}

at::Tensor peak_attention(const at::Tensor& queries, int64_t first_position, const CachedHeads& cache,
                          const AttentionOptions& options) {
  return gather_attention("peak_attention", queries, first_position, cache, options, Gather::peak);
}

}  // namespace kvpress::ops
