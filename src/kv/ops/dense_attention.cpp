#include "ops/dense_attention.hpp"

#include <ATen/ATen.h>

#include <atomic>

#include "ops/parts.hpp"
#include "ops/tensor_cores.hpp"

namespace kvpress::ops {
namespace {

/// The libraries that a process can load do not change.
std::atomic<bool> cudnn_has_failed = false;

/// The rows from one head to the next, if they are evenly spaced.
int64_t head_spacing(const CachedHeads& cache) {
  return cache.heads.size() > 1 ? cache.heads[1].offset - cache.heads[0].offset : cache.heads[0].length;
}

}  // namespace

bool is_first_prefill(const AttentionSequence& sequence) {
  const auto& [cache, tokens, sealed] = sequence;
  for (int64_t h = 0; h < std::ssize(cache.heads); ++h) {
    if (cache.heads[h] != Segment{cache.heads[0].offset + h * head_spacing(cache), tokens}) return false;
  }
  return sealed.empty() && is_plain(cache) && !cache.bias.defined() && cache.format.dim % word_channels == 0;
}

at::Tensor attend_densely(const at::Tensor& queries, const CachedHeads& cache, double scale) {
  const int64_t heads = std::ssize(cache.heads);
  const int64_t dim = cache.format.dim;
  const auto by_head = [&](const at::Tensor& plane) {
    return plane.slice(0, cache.heads[0].offset)
        .as_strided({heads, queries.size(0), dim}, {head_spacing(cache) * dim, dim, 1});
  };
  const at::Tensor head_major = queries.to(cache.keys.scalar_type()).transpose(0, 1);
  at::Tensor output;  // [..., tokens, dim]
  if (cache.format.type == RowType::float32) {
    // There enable_gqa would choose the back end that stores all scores. So the cache's heads are the batch.
    const at::Tensor grouped = head_major.unflatten(0, {heads, -1});
    const auto for_group = [&](const at::Tensor& plane) { return by_head(plane).unsqueeze(1).expand_as(grouped); };
    output = at::scaled_dot_product_attention(grouped, for_group(cache.keys), for_group(cache.values), {}, 0,
                                              /*is_causal=*/true, scale);
  } else {
    output = at::scaled_dot_product_attention(head_major.unsqueeze(0), by_head(cache.keys).unsqueeze(0),
                                              by_head(cache.values).unsqueeze(0), {}, 0, /*is_causal=*/true, scale,
                                              /*enable_gqa=*/true);
  }
  return output.permute({2, 0, 1, 3}).to(queries.scalar_type()).contiguous().view(queries.sizes());
}

at::Tensor try_to_attend_densely(const at::Tensor& queries, const CachedHeads& cache, double scale) {
  if (cudnn_has_failed) return {};
  try {
    return attend_densely(queries, cache, scale);
  } catch (const c10::OutOfMemoryError&) {
    throw;
  } catch (const c10::Error&) {
    cudnn_has_failed = true;
    return {};
  }
}

bool has_cudnn_failed() { return cudnn_has_failed; }

}  // namespace kvpress::ops
