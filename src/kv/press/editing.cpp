#include <kvpress/ops/rows.hpp>

#include "press/selection.hpp"

namespace kvpress {
namespace {

using detail::CachePart;
using detail::LayerAccess;

}  // namespace

namespace editing {

void evict_below(Layer& layer, const at::Tensor& scores, double threshold, int64_t tail, std::string_view source) {
  const bool are_exact = tail <= LayerAccess::exact_tail(layer).coverage().unbroken_tail;
  CachePart& part = are_exact ? LayerAccess::exact_tail(layer) : LayerAccess::tail(layer);
  part.evict_tail(tail, ops::masked_key_indices(scores, static_cast<float>(threshold)),
                  detail::nan_message(layer, source));
}

void set_values(Layer& layer, int64_t head, const at::Tensor& values) {
  const CachePart& tail = LayerAccess::parts(layer).cache->thaw_to_rewrite();
  tail.head_rows(CachePart::values, head).copy_(ops::encode_rows(values, tail.format()));
}

void set_logit_bias(Layer& layer, const at::Tensor& bias) {
  if (!bias.isfinite().all().item<bool>()) detail::fail("a logit bias in layer {} is not finite", layer.index());
  layer.set_column(logit_bias_column, bias);
}

void mask_key_channels(Layer& layer, int64_t head, const at::Tensor& channels) {
  const CachePart& tail = LayerAccess::parts(layer).cache->thaw_to_rewrite();
  const at::Tensor keys = layer.view(head).keys()[0].masked_fill(channels, 0);
  tail.head_rows(CachePart::keys, head).copy_(ops::encode_rows(keys, tail.format()));
}

void keep_exact(Layer& layer) { LayerAccess::parts(layer).cache->set_progress({.until = layer.next_position()}); }

void set_value_rows(Layer& layer, const at::Tensor& places, const at::Tensor& values) {
  const CachePart& tail = LayerAccess::parts(layer).cache->thaw_to_rewrite();
  std::vector<at::Tensor> rows_by_head;
  for (const ops::Segment& head : tail.segments()) rows_by_head.push_back(at::arange(head.offset, head.end()));
  const at::Tensor rows = upload(at::cat(rows_by_head).index_select(0, places), tail.device());
  tail.plane(CachePart::values).index_copy_(0, rows, ops::encode_rows(values, tail.format()));
}

void evict_tokens_below(Layer& layer, const at::Tensor& scores, double threshold, int64_t first,
                        std::string_view source) {
  const int64_t tail = layer.next_position() - first;
  LayerAccess::parts(layer).cache->note_undecided_tokens(tail - scores.size(1));
  if (tail <= LayerAccess::exact_tail(layer).coverage().unbroken_tail)
    return evict_below(layer, scores, threshold, tail, source);

  if (scores.isnan().any().item<bool>()) throw InputError(detail::nan_message(layer, source));
  // One column before the scores and one after them stand for all older and all newer tokens.
  const at::Tensor goes = at::constant_pad_nd(scores < static_cast<float>(threshold), {1, 1});
  std::vector<at::Tensor> masks =
      scoring::unpack(layer, (layer.positions() - (first - 1)).clamp(0, scores.size(1) + 1));
  for (int64_t head = 0; head < layer.heads(); ++head) masks[head] = goes[head].index_select(0, masks[head]);
  layer.keep(~at::cat(masks));
}

}  // namespace editing
}  // namespace kvpress
