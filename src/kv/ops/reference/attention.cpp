#include <ATen/ATen.h>

#include <functional>
#include <kvpress/ops/rows.hpp>

#include "ops/backend.hpp"
#include "ops/calibration.hpp"
#include "ops/parts.hpp"

namespace kvpress::ops::reference {
namespace {

/// Queries are taken in tiles of about this many scores.
constexpr int64_t tile_scores = int64_t{1} << 24;

at::Tensor head_rows(const at::Tensor& plane, const Segment& head, RowFormat format, at::ScalarType type) {
  const at::Tensor rows = plane.narrow(0, head.offset, head.length);
  return (format.quantized() ? decode_calibrated(rows, format) : rows).to(type);
}

/// [queries, keys], true where a query sees a key.
at::Tensor visible(const at::Tensor& query_positions, const at::Tensor& key_positions, int64_t sliding_window) {
  const at::Tensor distance = query_positions.unsqueeze(1) - key_positions;
  return sliding_window > 0 ? (distance >= 0) & (distance < sliding_window) : distance >= 0;
}

/// One head's entries in all of a sequence's parts, with the open part's last.
struct JoinedHead {
  at::Tensor keys;       ///< [entries, dim]
  at::Tensor values;     ///< Likewise
  at::Tensor positions;  ///< [entries]
  at::Tensor bias;       ///< [entries], if any part has one
};

/// What one head's rows in a part stand for.
struct PlainPart {
  const CachedHeads* source;
  at::Tensor keys;       ///< [entries, dim]
  at::Tensor values;     ///< Likewise
  at::Tensor positions;  ///< [entries]
  at::Tensor bias;       ///< [entries], if it has one
};

PlainPart plain_part(const CachedHeads& part, int64_t h, at::ScalarType type) {
  const Segment head = part.heads[h];
  const auto plain = [&](const at::Tensor& plane, RowFormat format, const auto& to_plain) {
    if (!part.calibration.defined()) return head_rows(plane, head, format, type);
    return to_plain(head_rows(plane, head, format, at::kFloat), part.calibration[h]).to(type);
  };
  return {&part, plain(part.keys, part.format, to_plain_keys),
          plain(part.values, format_of_values(part), to_plain_values),
          part.positions.narrow(0, head.offset, head.length),
          part.bias.defined() ? part.bias.narrow(0, head.offset, head.length) : at::Tensor()};
}

/// Forks share their parts, so those that are `known` from another sequence are not decoded again.
std::vector<PlainPart> plain_parts(const AttentionSequence& sequence, int64_t h, at::ScalarType type,
                                   std::span<const PlainPart> known) {
  std::vector<PlainPart> parts;
  for_head_parts(sequence, h, [&](const CachedHeads& part, Segment /*head*/) {
    const auto same = std::ranges::find_if(known, [&](const PlainPart& other) {
      return is_same_part(part, *other.source) && part.positions.is_same(other.source->positions);
    });
    parts.push_back(same != known.end() ? *same : plain_part(part, h, type));
  });
  return parts;
}

JoinedHead join_parts(std::span<const PlainPart> parts, bool with_bias) {
  const auto joined = [&](const auto& rows_of) {
    std::vector<at::Tensor> pieces;
    for (const PlainPart& part : parts) pieces.push_back(std::invoke(rows_of, part));
    return pieces.size() == 1 ? pieces[0] : at::cat(pieces);
  };
  const auto bias_of = [](const PlainPart& part) {
    return part.bias.defined() ? part.bias : at::zeros_like(part.positions, at::kFloat);
  };
  return {joined(&PlainPart::keys), joined(&PlainPart::values), joined(&PlainPart::positions),
          with_bias ? joined(bias_of) : at::Tensor()};
}

/// `queries` ([1, group, tokens, dim]) belong to the last of the head's first `entries`.
at::Tensor attend_masked(const at::Tensor& queries, const JoinedHead& head, int64_t entries,
                         const AttentionOptions& options) {
  const int64_t tokens = queries.size(2);
  const at::Tensor keys = head.keys.slice(0, 0, entries);
  const at::Tensor values = head.values.slice(0, 0, entries);
  const at::Tensor positions = head.positions.slice(0, 0, entries);
  at::Tensor mask = at::ones({tokens, entries}, positions.options().dtype(at::kBool)).tril_(entries - tokens);
  if (options.sliding_window > 0)
    mask &= positions.slice(0, entries - tokens).unsqueeze(1) - positions < options.sliding_window;
  if (queries.is_cpu() && !head.bias.defined()) {
    const std::array<int64_t, 4> shape{1, queries.size(1), -1, -1};
    return at::scaled_dot_product_attention(queries, keys.expand(shape), values.expand(shape), mask, 0, false,
                                            options.scale);
  }
  // On a GPU, each head and tile has a shape of its own, for which cuDNN would build a plan.
  const at::Tensor scores = at::matmul(queries.to(at::kFloat) * options.scale, keys.to(at::kFloat).t());
  if (head.bias.defined()) scores.add_(head.bias.slice(0, 0, entries));
  return at::matmul(scores.masked_fill_(~mask, -INFINITY).softmax(-1), values.to(at::kFloat));
}

/// `queries` and `output` are [1, group, tokens, dim].
void attend_head(const at::Tensor& queries, const JoinedHead& head, const AttentionOptions& options,
                 const at::Tensor& output) {
  const int64_t tokens = queries.size(2);
  const int64_t earlier = head.keys.size(0) - tokens;
  // is_causal aligns top-left, which is right only when there are no earlier entries.
  if (earlier == 0 && options.sliding_window == 0 && !head.bias.defined()) {
    output.copy_(at::scaled_dot_product_attention(queries, head.keys.expand_as(queries), head.values.expand_as(queries),
                                                  {}, 0, true, options.scale));
    return;
  }
  const int64_t tile = std::max<int64_t>(1, tile_scores / head.keys.size(0));
  for (int64_t first = 0; first < tokens; first += tile) {
    const int64_t end = std::min(first + tile, tokens);
    output.slice(2, first, end).copy_(attend_masked(queries.slice(2, first, end), head, earlier + end, options));
  }
}

}  // namespace

at::Tensor attention(const at::Tensor& queries, std::span<const AttentionSequence> sequences,
                     const AttentionOptions& options) {
  at::Tensor output = at::empty(queries.sizes(), queries.options());
  const int64_t heads = std::ssize(sequences[0].cache.heads);
  const int64_t group = queries.size(1) / heads;
  for (int64_t h = 0; h < heads; ++h) {
    std::vector<PlainPart> parts;
    for (int64_t first = 0; const AttentionSequence& sequence : sequences) {
      const auto own = [&](const at::Tensor& all) {
        return all.narrow(0, first, sequence.tokens).narrow(1, h * group, group).transpose(0, 1).unsqueeze(0);
      };
      parts = plain_parts(sequence, h, queries.scalar_type(), parts);
      attend_head(own(queries), join_parts(parts, has_bias(sequence)), options, own(output));
      first += sequence.tokens;
    }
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
