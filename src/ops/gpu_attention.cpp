#include "ops/gpu_attention.hpp"

#include <ATen/ATen.h>

#include <kvpress/ops/rows.hpp>

#include "ops/calibration.hpp"
#include "ops/cuda/ops.hpp"
#include "ops/flash_attention.hpp"
#include "ops/parts.hpp"

namespace kvpress::ops {
namespace {

/// Flash attention does not split a head's keys among blocks, so fewer tokens than this would leave the GPU idle.
constexpr int64_t least_flash_tokens = 16;
/// cuDNN is the quickest on an H100, but plans for about 0.4 s for each new shape. Only a long prefill earns that back.
constexpr int64_t least_cudnn_tokens = 32768;

enum class Route {
  own_kernel,  ///< Takes anything, but uses no tensor cores.
  flash,  ///< Takes heads of any lengths in a 16-bit type, without a bias. Its windows count entries, not positions.
  dense,  ///< scaled_dot_product_attention, for a first prefill
};

/// The rows from one head to the next, if they are evenly spaced and hold nothing but the sequence's `tokens`.
std::optional<int64_t> dense_spacing(Heads heads, int64_t tokens) {
  const int64_t spacing = heads.size() > 1 ? heads[1].offset - heads[0].offset : tokens;
  for (int64_t h = 0; h < std::ssize(heads); ++h) {
    if (heads[h] != Segment{heads[0].offset + h * spacing, tokens}) return std::nullopt;
  }
  return spacing;
}

/// Packed parts count as having the queries' `type`, to which ATen's routes unpack them.
Route route_of(const AttentionSequence& sequence, at::ScalarType type, int64_t sliding_window) {
  const auto& [cache, tokens, sealed] = sequence;
  if (tokens < least_flash_tokens || cache.format.dim % 8 != 0 || has_bias(sequence)) return Route::own_kernel;
  const bool can_be_dense = sliding_window == 0 && sealed.empty() && dense_spacing(cache.heads, tokens);
  const auto is_float32 = [&](const CachedHeads& part) {
    return is_plain(part) ? part.format.type == RowType::float32 : type == at::kFloat;
  };
  if (any_part(sequence, is_float32)) return can_be_dense ? Route::dense : Route::own_kernel;
  if (!cuda::backend()->has_flash_attention(cache.keys.device())) return Route::own_kernel;
  if (can_be_dense && tokens >= least_cudnn_tokens) return Route::dense;
  return sliding_window == 0 || (cache.consecutive && sealed.empty()) ? Route::flash : Route::own_kernel;
}

/// The sequence's queries that are a whole window past its first. They see nothing sealed, so they may have a quicker
/// route than the early ones.
std::optional<AttentionSequence> late_queries(const AttentionSequence& sequence, at::ScalarType type,
                                              int64_t sliding_window) {
  if (sliding_window <= 0 || sequence.sealed.empty() || sequence.tokens <= sliding_window) return std::nullopt;
  AttentionSequence late{sequence.cache, sequence.tokens - sliding_window};
  if (route_of(late, type, sliding_window) == Route::own_kernel) return std::nullopt;
  return late;
}

/// Returns [tokens, heads, group, dim].
at::Tensor attend_dense(const at::Tensor& queries, const CachedHeads& cache, double scale) {
  const int64_t tokens = queries.size(0);
  const int64_t heads = std::ssize(cache.heads);
  const int64_t dim = cache.format.dim;
  const auto by_head = [&](const at::Tensor& plane) {
    return plane.slice(0, cache.heads[0].offset)
        .as_strided({heads, tokens, dim}, {*dense_spacing(cache.heads, tokens) * dim, dim, 1});
  };
  const at::Tensor head_major = queries.transpose(0, 1);
  if (cache.format.type != RowType::float32) {
    return at::scaled_dot_product_attention(head_major.unsqueeze(0), by_head(cache.keys).unsqueeze(0),
                                            by_head(cache.values).unsqueeze(0), {}, 0, /*is_causal=*/true, scale,
                                            /*enable_gqa=*/true)[0]
        .transpose(0, 1)
        .unflatten(1, {heads, -1});
  }
  // In float32, enable_gqa would choose the back end that stores all scores. So the cache's heads are the batch.
  const at::Tensor grouped = head_major.unflatten(0, {heads, -1});
  const auto for_group = [&](const at::Tensor& plane) { return by_head(plane).unsqueeze(1).expand_as(grouped); };
  return at::scaled_dot_product_attention(grouped, for_group(cache.keys), for_group(cache.values), {}, 0,
                                          /*is_causal=*/true, scale)
      .permute({2, 0, 1, 3});
}

CachedHeads unpacked(CachedHeads part, at::ScalarType type) {
  if (is_plain(part)) return part;
  const at::Tensor keys = plain_keys(part).to(type).contiguous();
  part.values = plain_values(part).to(type).contiguous();
  part.keys = keys;
  part.format = {row_type(type), keys.size(1)};
  part.value_format.reset();
  part.calibration.reset();
  return part;
}

at::Tensor attend_with_aten(Route route, const at::Tensor& queries, const AttentionSequence& stored,
                            const AttentionOptions& options) {
  const c10::DeviceGuard guard(queries.device());
  std::vector<CachedHeads> sealed;
  for (const CachedHeads& part : stored.sealed) sealed.push_back(unpacked(part, queries.scalar_type()));
  const AttentionSequence sequence{unpacked(stored.cache, queries.scalar_type()), stored.tokens, sealed};
  const CachedHeads& cache = sequence.cache;
  // ATen's kernels take one type, so the queries are rounded to the cache's.
  const at::Tensor output = route == Route::dense
                                ? attend_dense(queries.to(cache.keys.scalar_type()), cache, options.scale)
                                : attend_flash(queries, sequence, options);
  return output.to(queries.scalar_type()).contiguous().view(queries.sizes());
}

at::Tensor attend_early_and_late(const at::Tensor& queries, AttentionSequence early, const AttentionSequence& late,
                                 const AttentionOptions& options) {
  std::vector<Segment> early_heads;
  for (const Segment& head : early.cache.heads) early_heads.push_back({head.offset, head.length - late.tokens});
  early.cache.heads = early_heads;
  early.tokens -= late.tokens;
  return at::cat({cuda::backend()->ops.attention(queries.slice(0, 0, early.tokens), {&early, 1}, options),
                  attend_with_aten(Route::flash, queries.slice(0, early.tokens), late, options)});
}

/// How many sequences to take next. Only our own kernel takes several.
size_t sequences_in_next_call(std::span<const AttentionSequence> sequences, at::ScalarType type,
                              int64_t sliding_window) {
  const auto needs_own_call = [&](const AttentionSequence& sequence) {
    return route_of(sequence, type, sliding_window) != Route::own_kernel ||
           late_queries(sequence, type, sliding_window).has_value();
  };
  return std::max<size_t>(1, std::ranges::find_if(sequences, needs_own_call) - sequences.begin());
}

at::Tensor attend_together(const at::Tensor& queries, std::span<const AttentionSequence> sequences,
                           const AttentionOptions& options) {
  const AttentionSequence& first = sequences[0];
  if (const auto late = late_queries(first, queries.scalar_type(), options.sliding_window))
    return attend_early_and_late(queries, first, *late, options);
  const Route route = route_of(first, queries.scalar_type(), options.sliding_window);
  return route == Route::own_kernel ? cuda::backend()->ops.attention(queries, sequences, options)
                                    : attend_with_aten(route, queries, first, options);
}

}  // namespace

at::Tensor gpu_attention(const at::Tensor& queries, std::span<const AttentionSequence> sequences,
                         const AttentionOptions& options) {
  std::vector<at::Tensor> outputs;
  for (int64_t first_token = 0; !sequences.empty();) {
    const auto together =
        sequences.first(sequences_in_next_call(sequences, queries.scalar_type(), options.sliding_window));
    int64_t tokens = 0;
    for (const AttentionSequence& sequence : together) tokens += sequence.tokens;
    outputs.push_back(attend_together(queries.narrow(0, first_token, tokens), together, options));
    first_token += tokens;
    sequences = sequences.subspan(together.size());
  }
  return outputs.size() == 1 ? outputs[0] : at::cat(outputs);
}

}  // namespace kvpress::ops
