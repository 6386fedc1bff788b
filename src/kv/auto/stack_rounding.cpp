#include "auto/stack_rounding.hpp"

#include <kvpress/ops/calibration.hpp>
#include <kvpress/ops/rows.hpp>

namespace kvpress::fitting {
namespace {

/// The queries that read a chunk, as far as they differ: the bias of an entry makes up for its error with their mean.
struct Readers {
  explicit Readers(const AttentionTarget& target, const at::Tensor& sink_mass) {
    const at::Tensor emphasis = target.emphasis * (target.mass - sink_mass).clamp_min(1e-6);
    const at::Tensor weights = emphasis.square() / emphasis.square().sum(1, true);
    mean = at::bmm(weights.transpose(1, 2), target.queries);
    const at::Tensor spread =
        (target.queries - mean).mul_(weights.sqrt()).to(at::kBFloat16).transpose(1, 2).contiguous();
    covariance = times_transposed(spread, spread);
  }

  at::Tensor mean;        ///< [heads, 1, dim]
  at::Tensor covariance;  ///< [heads, dim, dim]
};

/// Those of one layer, with its own ids.
Entries of_layer(const Entries& stacked, int64_t layer, int64_t heads) {
  Entries own = stacked.selected(heads_in(stacked.ids).div(heads, "floor") == layer);
  own.ids -= layer * heads * ids_of_a_head;
  return own;
}

}  // namespace

StackRounding::StackRounding(const HeadStack& stack, const Entries& survivors, const at::Tensor& is_wide,
                             RowType narrow_type, bool has_sinks)
    : stack_(stack), has_sinks_(has_sinks) {
  const at::Device device = stack.layer().device();
  const auto add_share = [&](RowType type, const at::Tensor& mask) {
    const RowFormat format{type, stack.dim()};
    const at::Tensor ids = survivors.ids.masked_select(mask);
    const at::Tensor bias = at::empty(ids.sizes(), stack.value_mean.options());
    shares_.push_back({format,
                       at::constant_pad_nd(mask.cumsum(0) * mask - 1, {0, 1}, -1),
                       {ids,
                        ops::empty_rows(ids.size(0), format, device),
                        ops::empty_rows(ids.size(0), format, device),
                        {{std::string(logit_bias_column), bias}}}});
  };
  const at::Tensor is_sink = positions_in(survivors.ids) == 0;
  add_share(stack.layer().format().type, is_sink);
  add_share(narrow_type, ~is_wide & ~is_sink);
  add_share(wide_type, is_wide & ~is_sink);
}

void StackRounding::for_each_share(
    const HeadBatch& batch,
    const std::function<void(const Share&, const at::Tensor&, const at::Tensor&)>& write) const {
  for (const Share& share : shares_) {
    const at::Tensor places = share.places.take(batch.rows()).flatten();
    const at::Tensor from = (places >= 0).nonzero().flatten();
    const at::Device device = stack_.layer().device();
    if (from.size(0) > 0) write(share, upload(from, device), upload(places.index_select(0, from), device));
  }
}

void StackRounding::round(const HeadBatch& batch, const AttentionTarget& target, PaddedEntries entries,
                          bool spares_logits) const {
  const at::Tensor calibration = batch.own(stack_.calibration);
  const auto picked = [](const at::Tensor& padded, const at::Tensor& places) {
    return padded.flatten(0, 1).index_select(0, places);
  };
  std::optional<Readers> readers;
  if (spares_logits) {
    const at::Tensor sink_logits =
        at::bmm(target.queries, entries.keys.slice(1, 0, has_sinks_ ? 1 : 0).transpose(1, 2));
    readers.emplace(target, (sink_logits - target.log_total).exp().sum(2, true));
  }

  const at::Tensor keys = entries.keys;
  const at::Tensor stored_keys = ops::to_stored_keys(keys, calibration);
  const at::Tensor as_read = stored_keys.clone();
  for_each_share(batch, [&](const Share& share, const at::Tensor& from, const at::Tensor& to) {
    const at::Tensor rows =
        readers && share.format.bits() <= 4
            ? picked(ops::encode_keys(stored_keys, calibration, readers->covariance, share.format), from)
            : ops::encode_rows(picked(share.format.quantized() ? stored_keys : keys, from), share.format);
    share.entries.keys.index_copy_(0, to, rows);
    as_read.flatten(0, 1).index_copy_(0, from, ops::decode_rows(rows, share.format));
  });
  entries.keys = ops::to_plain_keys(as_read, calibration);
  if (has_sinks_) entries.keys.select(1, 0).copy_(as_read.select(1, 0));
  if (readers) entries.bias = entries.bias - ((entries.keys - keys) * readers->mean).sum(2);

  fit(target, entries, repeated_fits);
  const at::Tensor stored_values = ops::to_stored_values(entries.values, calibration);
  for_each_share(batch, [&](const Share& share, const at::Tensor& from, const at::Tensor& to) {
    const at::Tensor values = picked(share.format.quantized() ? stored_values : entries.values, from);
    share.entries.values.index_copy_(0, to, ops::encode_rows(values, share.format));
    share.entries.columns.begin()->second.index_copy_(0, to, picked(entries.bias, from));
  });
}

void StackRounding::add_to(std::span<Replacement> replacements, TokenRange range) const {
  const int64_t heads = stack_.layer().heads();
  for (int64_t layer = 0; Replacement& replacement : replacements) {
    if (has_sinks_) replacement.exact = of_layer(shares_.front().entries, layer, heads);
    const at::Tensor calibration = stack_.of_layer(stack_.calibration, layer).clone();
    for (const Share& share : std::span(shares_).subspan(1)) {
      replacement.rounded.push_back({.calibration = calibration,
                                     .key_format = share.format,
                                     .value_format = share.format,
                                     .first = range.first + (has_sinks_ ? 1 : 0),
                                     .end = range.end,
                                     .entries = of_layer(share.entries, layer, heads)});
    }
    ++layer;
  }
}

}  // namespace kvpress::fitting
