#include "auto/chunk_study.hpp"

#include <kvpress/ops/calibration.hpp>
#include <kvpress/ops/rows.hpp>
#include <numeric>

namespace kvpress::fitting {
namespace {

RowFormat calibrated_format(const Layer& layer, RowType type) { return {type, layer.shape().head_dim}; }

/// A bias, and those of another press.
int64_t column_count(const Layer& layer) { return 1 + layer.column_count(); }

/// [heads, 1]: what a change of a head's output counts for, given `values` ([heads, entries, dim]) and the output
/// `projection` ([heads, group, dim, hidden]). The scale of a layer's values says nothing of its effect, so it cancels.
at::Tensor head_weights(const at::Tensor& values, const at::Tensor& projection) {
  const at::Tensor centred = values - values.mean(1, true);
  const at::Tensor covariance = at::bmm(centred.transpose(1, 2), centred) / values.size(1);
  const at::Tensor gain = at::matmul(projection, projection.transpose(2, 3)).sum(1);
  const at::Tensor effect = (covariance * gain).sum({1, 2});
  const at::Tensor variance = covariance.diagonal(0, 1, 2).sum(1);
  return ((effect / effect.mean().clamp_min(1e-20)).sqrt() / variance.clamp_min(1e-20)).unsqueeze(1);
}

}  // namespace

int64_t rounded_entry_bytes(const Layer& layer, Widths widths) {
  return bytes_per_entry(calibrated_format(layer, widths.keys), calibrated_format(layer, widths.values),
                         column_count(layer));
}

int64_t exact_entry_bytes(const Layer& layer) {
  return bytes_per_entry(layer.format(), layer.format(), column_count(layer));
}

int64_t uncompressed_entry_bytes(const Layer& layer) {
  return 2 * RowFormat{ops::row_type(layer.model().dtype), layer.shape().head_dim}.bytes();
}

ChunkStudy::ChunkStudy(Runner& runner, EntryRange chunk)
    : runner_(&runner),
      chunk_(chunk),
      first_position_(runner.layers().front().next_position() - std::ssize(runner.tokens()) + chunk.begin),
      sinks_(first_position_ == 0 ? 1 : 0) {
  std::vector<at::Tensor> importance;
  runner.probe_each(rereading_probes(runner, chunk), [&](const Layer& layer, const ProbeQueries& queries) {
    if (wide_targets_.empty()) allocate_targets(queries.queries.size(1) / layer.shape().group_size());
    layers_.push_back(study(layer, queries, importance));
  });
  for (at::Tensor& own : importance) own = own.cpu();
  const at::Tensor all = at::cat(importance);
  if (!all.isfinite().all().item<bool>())
    throw InputError("auto: the model's attention is not finite; a weight may be damaged, or float16 may overflow");
  all.slice(1, 0, sinks_).fill_(INFINITY);
  const at::Tensor order = all.flatten().argsort(/*stable=*/true, 0, /*descending=*/true);
  ranks_ = at::empty_like(order).index_copy_(0, order, at::arange(order.size(0))).view(all.sizes());
}

void ChunkStudy::allocate_targets(int64_t probe_tokens) {
  const std::span<const Layer> all = runner_->layers();
  std::vector<int64_t> sizes;
  for (const Layer& layer : all) {
    const int64_t queries = std::min(probe_tokens * layer.shape().group_size(), target_queries());
    sizes.push_back(2 * layer.heads() * queries * layer.shape().head_dim);
  }
  const at::TensorOptions options = at::TensorOptions(all[0].device()).dtype(at::kBFloat16);
  wide_targets_ = at::empty({std::reduce(sizes.begin(), sizes.end())}, options).split_with_sizes(sizes);
  for (size_t i = 0; i < all.size(); ++i)
    wide_targets_[i] = wide_targets_[i].view({2, all[i].heads(), -1, all[i].shape().head_dim});
}

ChunkStudy::LayerStudy ChunkStudy::study(const Layer& layer, const ProbeQueries& all_probes,
                                         std::vector<at::Tensor>& importance) const {
  const LayerView all = layer.views().front();
  // Rounded now as they will be kept, so that the fit sees the very logits that the target had.
  const at::Tensor queries = all_probes.queries.to(at::kBFloat16).to(at::kFloat);
  const ProbeQueries probes = for_chunk({queries, all_probes.elsewhere}, all, chunk_);
  const LayerView own = all.slice(chunk_.begin, chunk_.end, 0);
  const at::Tensor keys = own.keys();
  const at::Tensor values = own.values();

  LayerStudy result;
  const at::Tensor room = wide_targets_[layers_.size()];
  // [heads, entries]: about the square of what the outputs would change by without each entry
  std::vector<at::Tensor> changes;
  for (const EntryRange& heads : head_batches(layer)) {
    const auto part = [&](const at::Tensor& by_head) { return by_head.slice(0, heads.begin, heads.end); };
    ChunkAttention attention({part(probes.queries), part(probes.elsewhere)}, part(keys), sinks_);
    AttentionTarget& target = result.targets.emplace_back(attention.target(part(values), target_queries()));
    const at::Tensor spread = (part(values) - part(values).mean(1, true)).square().sum(2);
    changes.push_back(std::move(attention).squared_weights() * spread);
    target.queries = part(room[0]).copy_(target.queries);
    target.output = part(room[1]).copy_(target.output);
  }
  const at::Tensor query_sizes = ops::query_sizes(queries.square().mean(1), all.rope().frequencies().size(0));
  result.calibration = ops::calibrate(keys.slice(1, sinks_), values.slice(1, sinks_), query_sizes);
  importance.push_back(at::cat(changes) * head_weights(values.slice(1, sinks_), all.output_projection()));
  return result;
}

/// Over all layers and heads, with the sinks. A short text gets a few, even if its calibration uses up its bytes.
int64_t ChunkStudy::affordable_entries(double shrink, Widths widths) const {
  constexpr int64_t least_for_a_head = 8;
  int64_t uncompressed = 0;
  int64_t fixed = 0;
  std::vector<int64_t> entry_bytes;  // By head
  for (const Layer& layer : runner_->layers()) {
    uncompressed += layer.heads() * chunk_.size() * uncompressed_entry_bytes(layer);
    fixed +=
        calibration_bytes(layer.heads(), layer.shape().head_dim) + layer.heads() * sinks_ * exact_entry_bytes(layer);
    entry_bytes.insert(entry_bytes.end(), layer.heads(), rounded_entry_bytes(layer, widths));
  }
  const int64_t heads = ranks_.size(0);
  const int64_t left = static_cast<int64_t>(static_cast<double>(uncompressed) / shrink) - fixed;
  const at::Tensor by_entry = at::tensor(entry_bytes).repeat_interleave(chunk_.size());
  const at::Tensor by_rank = at::empty_like(by_entry).index_copy_(0, ranks_.flatten(), by_entry);
  const auto affordable = (by_rank.slice(0, heads * sinks_).cumsum(0) <= left).sum().item<int64_t>();
  return heads * sinks_ + std::max(heads * least_for_a_head, affordable);
}

void ChunkStudy::compress(double shrink, Widths widths, std::span<Replacement> replacements) const {
  const at::Tensor stays = ranks_ < affordable_entries(shrink, widths);
  int64_t first_head = 0;
  for (size_t i = 0; i < layers_.size(); ++i) {
    const Layer& layer = runner_->layers()[i];
    compress_layer(layer, layers_[i], stays.narrow(0, first_head, layer.heads()), widths, replacements[i]);
    first_head += layer.heads();
  }
}

void ChunkStudy::compress_layer(const Layer& layer, const LayerStudy& study, const at::Tensor& stays, Widths widths,
                                Replacement& replacement) const {
  const LayerView own = layer.views().front().slice(chunk_.begin, chunk_.end, 0);
  const at::Tensor all_keys = own.keys();
  const at::Tensor all_values = own.values();
  RoundedBlock block{.calibration = study.calibration,
                     .key_format = calibrated_format(layer, widths.keys),
                     .value_format = calibrated_format(layer, widths.values),
                     .first = first_position_ + sinks_,
                     .end = first_position_ + chunk_.size()};
  const RowFormat exact_format = layer.format();
  std::vector<Entries> rounded;
  std::vector<Entries> exact{replacement.exact};

  auto next_target = study.targets.begin();
  for (const EntryRange& heads : head_batches(layer)) {
    AttentionTarget target = *next_target++;
    const auto part = [&](const at::Tensor& by_head) { return by_head.slice(0, heads.begin, heads.end); };
    const Survivors kept(part(stays), layer.device());
    if (kept.empty()) continue;
    const at::Tensor calibration = part(study.calibration);

    // The keys are rounded first, so that the biases and the values make up for that too.
    const at::Tensor keys = kept.of(part(all_keys));
    const at::Tensor key_rows = ops::encode_rows(ops::to_stored_keys(keys, calibration), block.key_format);
    const at::Tensor keys_as_read = ops::to_plain_keys(ops::decode_rows(key_rows, block.key_format), calibration);
    keys_as_read.slice(1, 0, sinks_).copy_(keys.slice(1, 0, sinks_));
    target.queries = target.queries.to(at::kFloat);
    target.output = target.output.to(at::kFloat);
    const FittedEntries fitted = fit(target, keys_as_read, kept.of(part(all_values)), kept.is_real());
    const at::Tensor value_rows =
        ops::encode_rows(ops::to_stored_values(fitted.values, calibration), block.value_format);

    const std::string bias(logit_bias_column);
    const at::Tensor ids = entry_ids(part(stays), heads.begin, first_position_);
    const at::Tensor others = (positions_in(ids) >= block.first).nonzero().flatten();
    const at::Tensor rows = upload(others, layer.device());
    const auto but_sinks = [&](const at::Tensor& padded) { return kept.packed(padded).index_select(0, rows); };
    rounded.push_back(
        {ids.index_select(0, others), but_sinks(key_rows), but_sinks(value_rows), {{bias, but_sinks(fitted.bias)}}});
    if (sinks_ == 0) continue;
    exact.push_back({ids.masked_select(positions_in(ids) < block.first),
                     ops::encode_rows(keys.select(1, 0), exact_format),
                     ops::encode_rows(fitted.values.select(1, 0), exact_format),
                     {{bias, fitted.bias.select(1, 0)}}});
  }
  replacement.exact = merge_entries(exact);
  if (rounded.empty()) return;
  block.entries = merge_entries(rounded);
  replacement.rounded.push_back(std::move(block));
}

}  // namespace kvpress::fitting
