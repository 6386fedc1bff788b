#include "ops/gpu_attention.hpp"

#include <ATen/ATen.h>

#include <kvpress/core/upload.hpp>
#include <kvpress/ops/rows.hpp>

#include "ops/cuda/ops.hpp"

namespace kvpress::ops {
namespace {

/// Flash attention does not split a head's keys among blocks, so fewer tokens than this would leave the GPU idle.
constexpr int64_t least_flash_tokens = 16;
/// cuDNN is the quickest on an H100, but plans for about 0.4 s for each new shape. Only a long prefill earns that back.
constexpr int64_t least_cudnn_tokens = 32768;

enum class Route {
  own_kernel,  ///< Takes anything, but uses no tensor cores.
  flash,       ///< Takes heads of any lengths in a 16-bit type. Its windows count entries, not positions.
  dense,       ///< scaled_dot_product_attention, for a first prefill
};

/// The rows from one head to the next, if they are evenly spaced and hold nothing but the sequence's `tokens`.
std::optional<int64_t> dense_spacing(Heads heads, int64_t tokens) {
  const int64_t spacing = heads.size() > 1 ? heads[1].offset - heads[0].offset : tokens;
  for (int64_t h = 0; h < std::ssize(heads); ++h) {
    if (heads[h] != Segment{heads[0].offset + h * spacing, tokens}) return std::nullopt;
  }
  return spacing;
}

Route route_of(const AttentionSequence& sequence, int64_t sliding_window) {
  const auto& [cache, tokens, sealed] = sequence;
  if (tokens < least_flash_tokens || cache.format.dim % 8 != 0) return Route::own_kernel;
  const bool can_be_dense = sliding_window == 0 && dense_spacing(cache.heads, tokens);
  if (cache.format.type == RowType::float32) return can_be_dense ? Route::dense : Route::own_kernel;
  if (!cuda::backend()->has_flash_attention(cache.keys.device())) return Route::own_kernel;
  if (can_be_dense && tokens >= least_cudnn_tokens) return Route::dense;
  return sliding_window == 0 || cache.consecutive ? Route::flash : Route::own_kernel;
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

/// Each of the cache's heads is a sequence of its own to flash attention. Returns [tokens, heads, group, dim].
at::Tensor attend_flash(const at::Tensor& queries, const CachedHeads& cache, const AttentionOptions& options) {
  const int64_t tokens = queries.size(0);
  const int64_t heads = std::ssize(cache.heads);
  const at::Tensor table = at::zeros({3, heads + 1}, at::kInt);
  auto rows = table.accessor<int32_t, 2>();
  enum Row { query_offsets, key_offsets, lengths };
  for (int64_t h = 0; h <= heads; ++h) {
    const Segment head = h < heads ? cache.heads[h] : Segment{cache.heads.back().end(), 0};
    rows[query_offsets][h] = c10::checked_convert<int32_t>(h * tokens, "int32");
    rows[key_offsets][h] = c10::checked_convert<int32_t>(head.offset, "int32");
    rows[lengths][h] = static_cast<int32_t>(head.length);
  }
  const at::Tensor on_device = upload(table, queries.device());

  const at::Tensor packed = queries.unflatten(1, {heads, -1}).transpose(0, 1).contiguous().flatten(0, 1);
  const int64_t longest = std::ranges::max(cache.heads, {}, &Segment::length).length;
  const int64_t earlier_keys = options.sliding_window > 0 ? std::min(options.sliding_window, longest) - 1 : -1;
  // Its causal mask lines up the last query with the last key.
  const at::Tensor output = std::get<0>(at::_flash_attention_forward(
      packed, cache.keys.unsqueeze(1), cache.values.unsqueeze(1), on_device[query_offsets], on_device[key_offsets],
      tokens, longest, /*dropout_p=*/0, /*is_causal=*/true, /*return_debug_mask=*/false, options.scale, earlier_keys,
      /*window_size_right=*/0, /*seqused_k=*/on_device[lengths].narrow(0, 0, heads)));
  return output.unflatten(0, {heads, tokens}).transpose(0, 1);
}

/// ATen's kernels take one type, so the queries are rounded to the cache's.
at::Tensor attend_with_aten(Route route, const at::Tensor& queries, const CachedHeads& cache,
                            const AttentionOptions& options) {
  const c10::DeviceGuard guard(queries.device());
  const at::Tensor rounded = queries.to(cache.keys.scalar_type());
  const at::Tensor output =
      route == Route::dense ? attend_dense(rounded, cache, options.scale) : attend_flash(rounded, cache, options);
  return output.to(queries.scalar_type()).contiguous().view(queries.sizes());
}

AttentionSequence unpacked(AttentionSequence sequence, at::ScalarType type) {
  CachedHeads& cache = sequence.cache;
  for (at::Tensor* const plane : {&cache.keys, &cache.values})
    *plane = reference::decode_rows(*plane, cache.format).to(type).contiguous();
  cache.format.type = row_type(type);
  return sequence;
}

/// Takes a quantized sequence alone, so that only one is unpacked at a time.
size_t sequences_in_next_call(std::span<const AttentionSequence> sequences, int64_t sliding_window) {
  const auto needs_own_call = [&](const AttentionSequence& sequence) {
    return sequence.cache.format.quantized() || route_of(sequence, sliding_window) != Route::own_kernel;
  };
  return std::max<size_t>(1, std::ranges::find_if(sequences, needs_own_call) - sequences.begin());
}

at::Tensor attend_in_one_call(const at::Tensor& queries, std::span<const AttentionSequence> sequences,
                              const AttentionOptions& options) {
  if (sequences[0].cache.format.quantized()) {
    const AttentionSequence floating = unpacked(sequences[0], queries.scalar_type());
    return attend_in_one_call(queries, {&floating, 1}, options);
  }
  const Route route = route_of(sequences[0], options.sliding_window);
  return route == Route::own_kernel ? cuda::backend()->ops.attention(queries, sequences, options)
                                    : attend_with_aten(route, queries, sequences[0].cache, options);
}

}  // namespace

at::Tensor gpu_attention(const at::Tensor& queries, std::span<const AttentionSequence> sequences,
                         const AttentionOptions& options) {
  std::vector<at::Tensor> outputs;
  for (int64_t first_token = 0; !sequences.empty();) {
    const auto together = sequences.first(sequences_in_next_call(sequences, options.sliding_window));
    int64_t tokens = 0;
    for (const AttentionSequence& sequence : together) tokens += sequence.tokens;
    outputs.push_back(attend_in_one_call(queries.narrow(0, first_token, tokens), together, options));
    first_token += tokens;
    sequences = sequences.subspan(together.size());
  }
  return outputs.size() == 1 ? outputs[0] : at::cat(outputs);
}

}  // namespace kvpress::ops
