#include "ops/flash_attention.hpp"

#include <ATen/ATen.h>

#include <kvpress/core/upload.hpp>

namespace kvpress::ops {
namespace {

/// Each head of a part is a sequence of its own to flash attention, which finds it by these rows of a table.
enum FlashRow { flash_query_offsets, flash_key_offsets, flash_lengths, flash_rows };

/// [parts, flash_rows, heads + 1], with the open part last.
at::Tensor flash_tables(const AttentionSequence& sequence) {
  const int64_t heads = std::ssize(sequence.cache.heads);
  const int64_t sealed = std::ssize(sequence.sealed);
  at::Tensor tables = at::empty({sealed + 1, flash_rows, heads + 1}, at::kInt);
  auto cells = tables.accessor<int32_t, 3>();
  for (int64_t p = 0; p <= sealed; ++p) {
    const CachedHeads& part = p < sealed ? sequence.sealed[p] : sequence.cache;
    for (int64_t h = 0; h <= heads; ++h) {
      const Segment head = h < heads ? part.heads[h] : Segment{part.heads.back().end(), 0};
      cells[p][flash_query_offsets][h] = c10::checked_convert<int32_t>(h * sequence.tokens, "int32");
      cells[p][flash_key_offsets][h] = c10::checked_convert<int32_t>(head.offset, "int32");
      cells[p][flash_lengths][h] = static_cast<int32_t>(head.length);
    }
  }
  return tables;
}

int64_t longest_head(const CachedHeads& part) { return std::ranges::max(part.heads, {}, &Segment::length).length; }

/// Attention over some of the entries, from which that over more can be made.
struct PartialAttention {
  at::Tensor output;    ///< [heads × tokens, group, dim]
  at::Tensor log_sums;  ///< [heads × tokens, group, 1]: the log of the softmax's denominator

  /// `*this` must have seen an entry for each query.
  void merge(const PartialAttention& other) {
    // Flash attention marks a query that saw nothing with plus infinity.
    const at::Tensor others = other.log_sums.nan_to_num(/*nan=*/NAN, /*posinf=*/-INFINITY, /*neginf=*/-INFINITY);
    output = output.to(at::kFloat).lerp_(other.output.to(at::kFloat), (others - log_sums).sigmoid_());
    log_sums = at::logaddexp(log_sums, others);
  }
};

/// `queries` is [heads × tokens, group, dim]. The kernel takes one type, so they are rounded to the part's.
PartialAttention flash_over_part(const at::Tensor& queries, const CachedHeads& part, const at::Tensor& table,
                                 bool causal, const AttentionOptions& options) {
  const int64_t heads = std::ssize(part.heads);
  const int64_t longest = longest_head(part);
  constexpr int64_t no_limit = -1;
  const int64_t earlier_keys = options.sliding_window > 0 ? std::min(options.sliding_window, longest) - 1 : no_limit;
  // Its causal mask lines up the last query with the last key.
  const auto results = at::_flash_attention_forward(
      queries.to(part.keys.scalar_type()), part.keys.unsqueeze(1), part.values.unsqueeze(1), table[flash_query_offsets],
      table[flash_key_offsets], queries.size(0) / heads, longest, /*dropout_p=*/0, causal, /*return_debug_mask=*/false,
      options.scale, earlier_keys, /*window_size_right=*/causal ? 0 : no_limit,
      /*seqused_k=*/table[flash_lengths].narrow(0, 0, heads));
  return {std::get<0>(results), std::get<1>(results).t().unsqueeze(2)};
}

}  // namespace

at::Tensor attend_flash(const at::Tensor& queries, const AttentionSequence& sequence, const AttentionOptions& options) {
  const int64_t heads = std::ssize(sequence.cache.heads);
  const at::Tensor tables = upload(flash_tables(sequence), queries.device());
  const at::Tensor by_head = queries.unflatten(1, {heads, -1}).transpose(0, 1).contiguous().flatten(0, 1);
  PartialAttention all = flash_over_part(by_head, sequence.cache, tables[-1], /*causal=*/true, options);
  for (int64_t p = 0; p < std::ssize(sequence.sealed); ++p) {
    const CachedHeads& part = sequence.sealed[p];
    if (longest_head(part) > 0) all.merge(flash_over_part(by_head, part, tables[p], /*causal=*/false, options));
  }
  return all.output.unflatten(0, {heads, sequence.tokens}).transpose(0, 1);
}

}  // namespace kvpress::ops
