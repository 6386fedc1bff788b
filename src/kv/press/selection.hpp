#pragma once

#include <kvpress/ops/attention.hpp>
#include <kvpress/press/scorer_press.hpp>

#include "press/layer_parts.hpp"

namespace kvpress::detail {

/// For `values` and int64 `positions` of one shape: each value's mean over all that share its position.
inline at::Tensor mean_by_position(const at::Tensor& values, const at::Tensor& positions, int64_t position_count) {
  const at::Tensor index = positions.reshape({-1});
  const at::Tensor flat = values.reshape({-1});
  const at::Tensor zeros = at::zeros({position_count}, values.options());
  return (add_rows(zeros, index, flat) / add_rows(zeros, index, at::ones_like(flat)))
      .index_select(0, index)
      .view(values.sizes());
}

inline ops::AttentionOptions attention_options(const ModelInfo& model, int64_t layer) {
  return {model.scale_of(layer), model.layers[layer].sliding_window};
}

/// `kept` of `length` entries.
inline ops::Quota make_quota(int64_t length, Pins pins, int64_t kept) {
  const int64_t total = std::min(length, kept);
  const int64_t first = std::min(total, pins.sinks);
  const int64_t last = std::clamp<int64_t>(pins.recent, 0, total - first);
  return {first, last, total - first - last};
}

/// `selection` without a budget spent on entries that have left the layer's sliding window. The sinks were first to go.
inline Selection within_window(const Layer& layer, Selection selection) {
  if (layer.first_visible() == 0) return selection;
  selection.scores = selection.scores.masked_fill(layer.positions() < layer.first_visible(), -INFINITY);
  for (ops::Quota& quota : selection.quotas) quota.best += std::exchange(quota.first, 0);
  return selection;
}

/// `selection` must outlive the result.
inline ops::TopK top_of(const Layer& layer, const Selection& selection) {
  const CachePart& tail = LayerAccess::tail(layer);
  const std::span<const ops::Segment> segments = tail.segments();
  return {selection.scores, segments, selection.quotas, selection.shared, tail.plane(CachePart::positions)};
}

inline std::string nan_message(const Layer& layer, std::string_view source) {
  return fmt::format("{} gave a NaN score in layer {}", source, layer.index());
}

}  // namespace kvpress::detail
