#include "press/probe_queries.hpp"

#include <kvpress/ops/rows.hpp>

#include "press/layer_parts.hpp"

namespace kvpress::detail {
namespace {

constexpr int64_t sink_entries = 4;

/// [heads, group, tokens]: the log-sum-exp of each query's logits over its own probe, up to itself. `queries` are
/// [heads, group, tokens, dim], and `keys` [heads, tokens, dim].
at::Tensor log_mass_within_probes(const at::Tensor& queries, const at::Tensor& keys, std::span<const int64_t> lengths) {
  // Padded to one length, all probes take one product.
  const at::Tensor sizes = at::tensor(at::IntArrayRef(lengths.data(), lengths.size())).unsqueeze(1);
  const at::Tensor places = at::arange(std::ranges::max(lengths));
  const at::Tensor is_token = places < sizes;
  const at::Tensor rows = upload(((sizes.cumsum(0) - sizes + places) * is_token).flatten(), keys.device());
  const at::Tensor own_queries = queries.index_select(2, rows).unflatten(2, is_token.sizes());
  const at::Tensor own_keys = keys.index_select(1, rows).unflatten(1, is_token.sizes()).unsqueeze(1);
  const at::Tensor is_later = upload(places > places.unsqueeze(1), keys.device());
  const at::Tensor logits = at::matmul(own_queries, own_keys.transpose(3, 4)).masked_fill_(is_later, -INFINITY);
  return logits.logsumexp(4).flatten(2).index_select(2, upload(is_token.flatten().nonzero().flatten(), keys.device()));
}

}  // namespace

std::optional<SinkEntries> sealed_sinks(const Layer& layer, int64_t first_head, int64_t heads) {
  const std::span<const SealedPart> sealed = LayerAccess::parts(layer).cache->sealed();
  const auto opening = std::ranges::find(sealed, 0, [](const auto& part) { return part.rows.coverage().first; });
  if (opening == sealed.end() || layer.first_visible() > 0) return std::nullopt;
  int64_t count = sink_entries;
  for (int64_t h = 0; h < heads; ++h) count = std::min(count, opening->rows.segments()[first_head + h].length);
  if (count == 0) return std::nullopt;
  const auto leading = [&](size_t plane) {
    std::vector<at::Tensor> each(heads);
    for (int64_t h = 0; h < heads; ++h) each[h] = opening->rows.head_rows(plane, first_head + h).narrow(0, 0, count);
    return at::stack(each);
  };
  return SinkEntries{ops::decode_rows(leading(CachePart::keys), opening->rows.format()), leading(CachePart::positions)};
}

ProbeQueries probe_queries(const Layer& layer, const Activations& activations, std::span<const int64_t> lengths) {
  const at::Tensor by_head = activations.queries.transpose(0, 1).unflatten(0, {layer.heads(), -1});
  const at::Tensor queries = by_head.to(at::kFloat).contiguous() * layer.scale();
  const at::Tensor keys = activations.keys.transpose(0, 1).to(at::kFloat);
  ProbeQueries all{queries.flatten(1, 2), log_mass_within_probes(queries, keys, lengths).flatten(1)};
  if (const std::optional<SinkEntries> sinks = sealed_sinks(layer, 0, layer.heads()))
    all.elsewhere = at::logaddexp(all.elsewhere, at::bmm(all.queries, sinks->keys.transpose(1, 2)).logsumexp(2));
  return all;
}

}  // namespace kvpress::detail
