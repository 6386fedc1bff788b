#include <ATen/ATen.h>

#include <kvpress/ops/rows.hpp>

#include "ops/backend.hpp"

namespace kvpress::ops::reference {
namespace {

/// Queries are taken in tiles of about this many scores.
constexpr int64_t tile_scores = int64_t{1} << 24;

at::Tensor head_rows(const at::Tensor& plane, const Segment& head, RowFormat format, at::ScalarType type) {
  const at::Tensor rows = plane.narrow(0, head.offset, head.length);
  return (format.quantized() ? reference::decode_rows(rows, format) : rows).to(type);
}

/// [queries, keys], true where a query sees a key.
at::Tensor visible(const at::Tensor& query_positions, const at::Tensor& key_positions, int64_t sliding_window) {
  const at::Tensor distance = query_positions.unsqueeze(1) - key_positions;
  return sliding_window > 0 ? (distance >= 0) & (distance < sliding_window) : distance >= 0;
}

/// All but `mask` ([queries, keys]) are [1, group, rows, dim].
at::Tensor attend_masked(const at::Tensor& queries, const at::Tensor& keys, const at::Tensor& values,
                         const at::Tensor& mask, double scale) {
  if (queries.is_cpu()) return at::scaled_dot_product_attention(queries, keys, values, mask, 0, false, scale);
  // Each head and tile has a shape of its own, for which cuDNN would build a plan.
  const at::Tensor scores = at::matmul(queries.to(at::kFloat) * scale, keys[0][0].to(at::kFloat).t());
  return at::matmul(scores.masked_fill_(~mask, -INFINITY).softmax(-1), values[0][0].to(at::kFloat));
}

void attend_sequence(const at::Tensor& queries, const CachedHeads& cache, const AttentionOptions& options,
                     const at::Tensor& output) {
  const int64_t tokens = queries.size(0);
  const int64_t group = queries.size(1) / std::ssize(cache.heads);
  for (int64_t h = 0; h < std::ssize(cache.heads); ++h) {
    const Segment& head = cache.heads[h];
    const auto own_heads = [&](const at::Tensor& all) {
      return all.narrow(1, h * group, group).transpose(0, 1).unsqueeze(0);
    };
    const auto for_group = [&](const at::Tensor& plane) {
      return head_rows(plane, head, cache.format, queries.scalar_type()).expand({1, group, -1, -1});
    };
    const at::Tensor keys = for_group(cache.keys);
    const at::Tensor values = for_group(cache.values);
    // is_causal aligns top-left, which is right only when there are no earlier entries.
    if (head.length == tokens && options.sliding_window == 0) {
      own_heads(output).copy_(
          at::scaled_dot_product_attention(own_heads(queries), keys, values, {}, 0, true, options.scale));
      continue;
    }
    const at::Tensor positions = cache.positions.narrow(0, head.offset, head.length);
    const int64_t tile = std::max<int64_t>(1, tile_scores / head.length);
    for (int64_t first = 0; first < tokens; first += tile) {
      const int64_t count = std::min(tile, tokens - first);
      const int64_t end = head.length - tokens + first + count;
      const at::Tensor mask =
          visible(positions.slice(0, end - count, end), positions.slice(0, 0, end), options.sliding_window);
      own_heads(output)
          .narrow(2, first, count)
          .copy_(attend_masked(own_heads(queries).narrow(2, first, count), keys.slice(2, 0, end),
                               values.slice(2, 0, end), mask, options.scale));
    }
  }
}

}  // namespace

at::Tensor attention(const at::Tensor& queries, std::span<const AttentionSequence> sequences,
                     const AttentionOptions& options) {
  at::Tensor output = at::empty(queries.sizes(), queries.options());
  int64_t first = 0;
  for (const auto& [cache, own] : sequences) {
    attend_sequence(queries.narrow(0, first, own), cache, options, output.narrow(0, first, own));
    first += own;
  }
  return output;
}

at::Tensor received_attention(const at::Tensor& queries, int64_t first_position, const CachedHeads& cache,
                              const AttentionOptions& options, Gather gather) {
  const int64_t tokens = queries.size(0);
  const int64_t group = queries.size(1) / std::ssize(cache.heads);
  const at::Tensor query_positions = at::arange(first_position, first_position + tokens, cache.positions.options());
  std::vector<at::Tensor> heads;
  for (const Segment& head : cache.heads) {
    const at::Tensor own = queries.narrow(1, std::ssize(heads) * group, group).transpose(0, 1).to(at::kFloat);
    const at::Tensor keys = head_rows(cache.keys, head, cache.format, at::kFloat);
    const at::Tensor positions = cache.positions.narrow(0, head.offset, head.length);
    const int64_t tile = std::max<int64_t>(1, tile_scores / (group * head.length + 1));
    heads.push_back(at::zeros({group, head.length}, keys.options()));
    for (int64_t first = 0; first < tokens; first += tile) {
      const at::Tensor hidden =
          ~visible(query_positions.slice(0, first, first + tile), positions, options.sliding_window);
      const at::Tensor scores = at::matmul(own.slice(1, first, first + tile) * options.scale, keys.t());
      const at::Tensor weights = scores.masked_fill_(hidden, -INFINITY).softmax(-1).masked_fill_(hidden, 0);
      heads.back() = gather == Gather::sum ? heads.back() + weights.sum(1) : heads.back().maximum(weights.amax(1));
    }
  }
  return at::cat(heads, 1);
}

}  // namespace kvpress::ops::reference
