#include "press/probe_queries.hpp"

#include <kvpress/ops/rows.hpp>

#include "press/layer_parts.hpp"

namespace kvpress::detail {
namespace {

/// [heads, group, tokens]: the log-sum-exp of each query's logits over its own probe, up to itself. `queries` are
/// [heads, group, tokens, dim], and `keys` [heads, tokens, dim].
at::Tensor log_mass_within_probes(const at::Tensor& queries, const at::Tensor& keys, std::span<const int64_t> lengths) {
  // Padded to one length, all probes take one product.
  const at::Device device = keys.device();
  const int64_t group = queries.size(1);
  const at::Tensor sizes = at::tensor(at::IntArrayRef(lengths.data(), lengths.size())).view({-1, 1, 1});
  const at::Tensor places = at::arange(std::ranges::max(lengths));
  const at::Tensor is_token = places < sizes;
  const at::Tensor key_rows = (sizes.cumsum(0) - sizes + places) * is_token;
  // [probes, group, places]
  const at::Tensor query_rows = key_rows + at::arange(group).unsqueeze(1) * keys.size(1);
  const auto by_probe = [&](const at::Tensor& by_head, const at::Tensor& rows) {
    const at::Tensor all_rows = rows.flatten() + at::arange(by_head.size(0)).unsqueeze(1) * by_head.size(1);
    return by_head.flatten(0, 1)
        .index_select(0, upload(all_rows.flatten(), device))
        .view({-1, rows[0].numel(), keys.size(2)});
  };
  const at::Tensor hidden =
      at::zeros({places.size(0), places.size(0)}).masked_fill_(places > places.unsqueeze(1), -INFINITY);
  const at::Tensor logits =
      at::baddbmm(upload(hidden.repeat({group, 1}), device), by_probe(queries.flatten(1, 2), query_rows),
                  by_probe(keys, key_rows).transpose(1, 2));
  // A query always sees its probe's first key.
  const at::Tensor log_mass = logits.select(2, 0) - logits.log_softmax(2).select(2, 0);
  const at::Tensor by_member = log_mass.view({keys.size(0), -1, group, places.size(0)}).transpose(1, 2).flatten(2);
  return by_member.index_select(2, upload(is_token.flatten().nonzero().flatten(), device));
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

ProbeQueries probe_queries(const Layer& layer, const Activations& activations, std::span<const int64_t> lengths,
                           int64_t open_sinks) {
  const at::Tensor by_head = activations.queries.transpose(0, 1).unflatten(0, {layer.heads(), -1});
  const at::Tensor queries =
      at::empty(by_head.sizes(), by_head.options().dtype(at::kFloat)).copy_(by_head).mul_(layer.scale());
  const at::Tensor keys = activations.keys.transpose(0, 1).to(at::kFloat);
  ProbeQueries all{queries.flatten(1, 2), log_mass_within_probes(queries, keys, lengths).flatten(1)};
  const auto count_elsewhere = [&](const at::Tensor& sink_keys) {
    all.elsewhere = at::logaddexp(all.elsewhere, at::bmm(all.queries, sink_keys.transpose(1, 2)).logsumexp(2));
  };
  if (const std::optional<SinkEntries> sinks = sealed_sinks(layer, 0, layer.heads())) count_elsewhere(sinks->keys);
  if (open_sinks > 0) count_elsewhere(layer.views().front().slice(0, open_sinks, 0).keys());
  return all;
}

}  // namespace kvpress::detail
