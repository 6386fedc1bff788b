#include "ops/gpu_attention.hpp"

#include <ATen/ATen.h>

#include <kvpress/core/upload.hpp>
#include <numeric>

#include "ops/cascade.hpp"
#include "ops/cuda/ops.hpp"
#include "ops/dense_attention.hpp"
#include "ops/fused_attention.hpp"
#include "ops/parts.hpp"
#include "ops/tensor_cores.hpp"

namespace kvpress::ops {
namespace {

/// Fewer tokens than this do not earn back the copies and the launches of a cascade.
constexpr int64_t least_cascade_tokens = 16;
/// A cascade copies the sealed entries that not all its sequences have, once for each. So of a head, they may be this
/// many.
constexpr int64_t most_unshared_entries = 2048;

enum class Route {
  own_kernel,  ///< Takes anything, but uses tensor cores only for quantized rows.
  dense,       ///< scaled_dot_product_attention
  cudnn,       ///< The same, or where that fails, a cascade
  cascade,
};

/// Sequences of a batch that one route takes together.
struct Call {
  std::vector<AttentionSequence> sequences;
  std::vector<Segment> queries;  ///< Each one's rows
  Route route = Route::own_kernel;

  void add(const AttentionSequence& sequence, Segment rows) {
    sequences.push_back(sequence);
    queries.push_back(rows);
  }
};

/// Whether rounding to 16 bits loses nothing that the sequence has. Packed parts count as having the queries' type.
bool has_16_bits(const AttentionSequence& sequence, at::ScalarType of_queries) {
  const auto has_more = [](const CachedHeads& part) { return !is_plain(part) || part.format.bits() != 16; };
  return at::elementSize(of_queries) == 2 || !any_part(sequence, has_more);
}

/// For `tokens` of sequences that share a context with `first`.
Route route_of(const AttentionSequence& first, int64_t tokens, at::ScalarType type, const AttentionOptions& options) {
  const bool has_window = options.sliding_window > 0;
  const bool window_counts_entries = first.cache.consecutive && first.sealed.empty() && !has_bias(first);
  const bool is_dense = !has_window && is_first_prefill(first);
  if (tokens < least_cascade_tokens || options.scale < least_cascade_scale) return Route::own_kernel;
  if (!has_16_bits(first, type)) return is_dense ? Route::dense : Route::own_kernel;
  if (has_window && !window_counts_entries) return Route::own_kernel;
  if (is_dense && tokens >= least_cudnn_tokens && first.cache.format.bits() == 16) return Route::cudnn;
  return Route::cascade;
}

/// The sequence's queries that are a whole window past its first. They see nothing sealed, so they may have a quicker
/// route than the early ones.
std::optional<AttentionSequence> late_queries(const AttentionSequence& sequence, at::ScalarType type,
                                              const AttentionOptions& options) {
  if (options.sliding_window <= 0 || sequence.sealed.empty()) return std::nullopt;
  AttentionSequence late{sequence.cache, sequence.tokens - options.sliding_window};
  if (route_of(late, late.tokens, type, options) == Route::own_kernel) return std::nullopt;
  return late;
}

int64_t entries_in(const PartRefs& parts) {
  int64_t entries = 0;
  for (const CachedHeads* const part : parts) entries += total_length(part->heads);
  return entries;
}

/// The sealed parts that some sequences have in common.
class SharedContext {
 public:
  SharedContext(const AttentionSequence& first, at::ScalarType of_queries)
      : parts_(refs_to(first.sealed)),
        first_entries_(entries_in(parts_)),
        type_(product_type(of_queries, first.cache)) {}

  /// Returns whether `sequence` has nearly the same parts, and then counts it among them.
  bool admit(const AttentionSequence& sequence, at::ScalarType of_queries) {
    const int64_t heads = std::ssize(sequence.cache.heads);
    if (product_type(of_queries, sequence.cache) != type_ || (sequences_ + 1) * heads > most_fused_tasks) return false;
    auto [shared, own] = divide_parts(sequence.sealed, parts_);
    if (shared.empty() ||
        std::max(entries_in(own), first_entries_ - entries_in(shared)) > heads * most_unshared_entries)
      return false;
    parts_ = std::move(shared);
    ++sequences_;
    return true;
  }

 private:
  PartRefs parts_;
  int64_t first_entries_;
  at::ScalarType type_;
  int64_t sequences_ = 1;
};

std::vector<Call> calls_by_context(std::span<const AttentionSequence> sequences, at::ScalarType type,
                                   const AttentionOptions& options) {
  std::vector<Call> calls;
  std::vector<std::pair<SharedContext, size_t>> contexts;  // Each with its call
  for (int64_t first_row = 0; const AttentionSequence& sequence : sequences) {
    // A single token is being decoded, which our own kernel is made for.
    const bool may_share = sequence.tokens > 1 && options.sliding_window == 0 && has_16_bits(sequence, type);
    auto context = may_share ? contexts.begin() : contexts.end();
    while (context != contexts.end() && !context->first.admit(sequence, type)) ++context;
    const size_t index = context != contexts.end() ? context->second : calls.size();
    if (index == calls.size()) {
      calls.emplace_back();
      if (may_share) contexts.emplace_back(SharedContext(sequence, type), index);
    }
    calls[index].add(sequence, {first_row, sequence.tokens});
    first_row += sequence.tokens;
  }
  return calls;
}

/// All that goes to our own kernel is one call. `early_heads` keeps what the calls point to.
std::vector<Call> plan_calls(std::span<const AttentionSequence> sequences, at::ScalarType type,
                             const AttentionOptions& options, std::vector<std::vector<Segment>>& early_heads) {
  std::vector<Call> calls;
  Call rest;
  for (Call& call : calls_by_context(sequences, type, options)) {
    AttentionSequence& first = call.sequences[0];
    if (const std::optional<AttentionSequence> late = late_queries(first, type, options)) {
      calls.push_back({{*late}, {{call.queries[0].end() - late->tokens, late->tokens}}, Route::cascade});
      std::vector<Segment>& heads = early_heads.emplace_back(first.cache.heads.begin(), first.cache.heads.end());
      for (Segment& head : heads) head.length -= late->tokens;
      first.cache.heads = heads;
      call.queries[0].length = first.tokens -= late->tokens;
    }
    call.route = route_of(first, total_length(call.queries), type, options);
    if (call.route != Route::own_kernel) {
      calls.push_back(std::move(call));
      continue;
    }
    for (size_t i = 0; i < call.sequences.size(); ++i) rest.add(call.sequences[i], call.queries[i]);
  }
  if (!rest.sequences.empty()) calls.push_back(std::move(rest));
  return calls;
}

at::Tensor attend_by_route(const Call& call, const at::Tensor& queries, const AttentionOptions& options) {
  const CachedHeads& first = call.sequences[0].cache;
  if (call.route == Route::own_kernel) return cuda::backend()->ops.attention(queries, call.sequences, options);
  if (call.route == Route::dense) return attend_densely(queries, first, options.scale);
  const at::Tensor output =
      call.route == Route::cudnn ? try_to_attend_densely(queries, first, options.scale) : at::Tensor();
  return output.defined() ? output : attend_in_cascade(queries, call.sequences, options);
}

/// Int64: the rows of `segments`, one after another.
at::Tensor row_indices(std::span<const Segment> segments, at::Device device) {
  const at::Tensor rows = at::empty({total_length(segments)}, at::kLong);
  auto* next = rows.data_ptr<int64_t>();
  for (const Segment& segment : segments) {
    std::iota(next, next + segment.length, segment.offset);
    next += segment.length;
  }
  return upload(rows, device);
}

}  // namespace

at::Tensor gpu_attention(const at::Tensor& queries, std::span<const AttentionSequence> sequences,
                         const AttentionOptions& options) {
  const c10::DeviceGuard guard(queries.device());
  std::vector<std::vector<Segment>> early_heads;
  const std::vector<Call> calls = plan_calls(sequences, queries.scalar_type(), options, early_heads);
  if (calls.size() == 1 && std::ranges::is_sorted(calls[0].queries, {}, &Segment::offset))
    return attend_by_route(calls[0], queries, options);
  at::Tensor output = at::empty(queries.sizes(), queries.options());
  for (const Call& call : calls) {
    if (call.queries.size() == 1) {
      const auto own = [&](const at::Tensor& all) {
        return all.narrow(0, call.queries[0].offset, call.queries[0].length);
      };
      own(output).copy_(attend_by_route(call, own(queries), options));
    } else {
      const at::Tensor rows = row_indices(call.queries, queries.device());
      output.index_copy_(0, rows, attend_by_route(call, queries.index_select(0, rows), options));
    }
  }
  return output;
}

}  // namespace kvpress::ops
