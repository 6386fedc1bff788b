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

at::Tensor gather_attention(std::string_view op, const at::Tensor& queries, int64_t first_position,
                            const CachedHeads& cache, const AttentionOptions& options, Gather gather) {
  check_queries(op, queries, cache);
  const bool fit = queries.is_cpu() ? is_cpu_float(queries) : !cache.format.quantized();
  return ops_for(op, queries, fit).received_attention(queries, first_position, cache, options, gather);
}

}  // namespace

at::Tensor attention(const at::Tensor& queries, std::span<const AttentionSequence> sequences,
                     const AttentionOptions& options) {
  int64_t tokens = 0;
  for (const auto& [cache, own] : sequences) {
    check_queries("attention", queries, cache);
    if (cache.format != sequences[0].cache.format || cache.heads.size() != sequences[0].cache.heads.size()) {
      kvpress::detail::fail("attention: the caches of a batch must have the same heads and format");
    }
    if (own < 1 || std::ranges::any_of(cache.heads, [own = own](const Segment& head) { return head.length < own; })) {
      kvpress::detail::fail("attention: every head must end with the entries of the sequence's {} queries", own);
    }
    tokens += own;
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
