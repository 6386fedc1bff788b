#include <kvpress/ops/rows.hpp>

#include "press/selection.hpp"

namespace kvpress {
namespace {

using detail::CachePart;
using detail::LayerAccess;

/// [entries], int64: where each of a head's entries in `part` comes among the head's entries in all `parts`.
at::Tensor places_in_head(const CachePart& part, std::span<CachePart* const> parts, int64_t head) {
  const at::Tensor own = part.head_rows(CachePart::positions, head);
  at::Tensor places = at::arange(own.size(0), own.options().dtype(at::kLong));
  for (const CachePart* const other : parts) {
    if (other != &part) places += at::searchsorted(other->head_rows(CachePart::positions, head), own);
  }
  return places;
}

}  // namespace

namespace editing {

void evict_below(Layer& layer, const at::Tensor& scores, double threshold, int64_t tail, std::string_view source) {
  LayerAccess::tail(layer).evict_tail(tail, ops::masked_key_indices(scores, static_cast<float>(threshold)),
                                      detail::nan_message(layer, source));
}

void set_values(Layer& layer, int64_t head, const at::Tensor& values) {
  const CachePart& tail = LayerAccess::tail(layer);
  tail.head_rows(CachePart::values, head).copy_(ops::encode_rows(values, tail.format()));
}

void set_logit_bias(Layer& layer, const at::Tensor& bias) {
  if (!bias.isfinite().all().item<bool>()) detail::fail("a logit bias in layer {} is not finite", layer.index());
  layer.set_column(detail::logit_bias_column, bias);
}

void mask_key_channels(Layer& layer, int64_t head, const at::Tensor& channels) {
  const CachePart& tail = LayerAccess::tail(layer);
  const at::Tensor keys = layer.view(head).keys()[0].masked_fill(channels, 0);
  tail.head_rows(CachePart::keys, head).copy_(ops::encode_rows(keys, tail.format()));
}

void renumber(Layer& layer) {
  detail::LayerCache& cache = *LayerAccess::parts(layer).cache;
  const std::vector<CachePart*> parts = cache.parts();
  std::vector<int64_t> first_places(layer.heads(), layer.next_position());
  for (const CachePart* const part : parts) {
    for (int64_t head = 0; head < layer.heads(); ++head) first_places[head] -= part->segments()[head].length;
  }
  for (CachePart* const part : parts) {
    const size_t column = part->column(detail::rope_offset_column);
    part->make_writable(column);
    part->make_writable(CachePart::keys);
    for (int64_t head = 0; head < layer.heads(); ++head) {
      const at::Tensor stored = part->head_rows(CachePart::keys, head);
      const at::Tensor old_offsets = part->head_rows(column, head);
      const at::Tensor offsets =
          places_in_head(*part, parts, head) + first_places[head] - part->head_rows(CachePart::positions, head);
      const at::Tensor keys = ops::decode_rows(stored, part->format());
      stored.copy_(
          ops::encode_rows(LayerAccess::parts(layer).rope->shift(keys, offsets - old_offsets), part->format()));
      old_offsets.copy_(offsets);
    }
  }
  cache.set_lowest_rope_position(std::ranges::min(first_places));
}

}  // namespace editing

void detail::evict_tokens_below(Layer& layer, const at::Tensor& scores, double threshold, int64_t first,
                                std::string_view source) {
  const int64_t tail = layer.next_position() - first;
  if (tail <= LayerAccess::tail(layer).coverage().unbroken_tail)
    return editing::evict_below(layer, scores, threshold, tail, source);

  if (scores.isnan().any().item<bool>()) throw InputError(nan_message(layer, source));
  // One column before the scores and one after them stand for all older and all newer tokens.
  const at::Tensor goes = at::constant_pad_nd(scores < static_cast<float>(threshold), {1, 1});
  std::vector<at::Tensor> masks =
      scoring::unpack(layer, (layer.positions() - (first - 1)).clamp(0, scores.size(1) + 1));
  for (int64_t head = 0; head < layer.heads(); ++head) masks[head] = goes[head].index_select(0, masks[head]);
  layer.keep(~at::cat(masks));
}

}  // namespace kvpress
