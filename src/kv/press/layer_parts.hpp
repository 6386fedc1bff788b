#pragma once

#include <kvpress/press/base_press.hpp>
#include <kvpress/press/layer.hpp>

#include "cache/layer_cache.hpp"

namespace kvpress::detail {

/// Where a chunk lies in a context whose chunks are each compressed on their own, in unprotected tokens. A budget for
/// the whole is shared among them by their length.
struct ChunkShare {
  int64_t begin = 0;
  int64_t end = 0;
  int64_t total = 0;  ///< 0 if the layer has a budget to itself.
};

/// What a session lends to a Layer.
struct LayerParts {
  LayerCache* cache;
  PressState* state;
  std::vector<std::string>* warnings;
  const ModelInfo* model;
  const Rope* rope;
  int64_t index;
  HeadShape shape;
  int64_t next_position;
  ChunkShare share;
  uint64_t seed;
  Needs needs;
  bool is_chat;
};

/// The insides of Layer, LayerView and BasePress, for the functions that build on them.
struct LayerAccess {
  static const LayerParts& parts(const Layer& layer) { return *layer.parts_; }
  /// With all of the layer's entries, as plain rows.
  static CachePart& tail(const Layer& layer) { return layer.parts_->cache->thaw(); }
  /// It may lack entries that are rounded, but has the same coverage and this step's entries, and costs nothing.
  static CachePart& exact_tail(const Layer& layer) { return layer.parts_->cache->tail(); }
  static std::vector<int64_t> lengths(const Layer& layer) {
    std::vector<int64_t> each(layer.heads());
    for (int64_t head = 0; head < layer.heads(); ++head) each[head] = layer.length(head);
    return each;
  }
  static Activations& activations(Layer& layer) { return layer.activations_; }
  static std::vector<int64_t>& basis(Layer& layer) { return layer.basis_; }
  static const std::vector<int64_t>& basis(const Layer& layer) { return layer.basis_; }
  static void rehearse(Layer& layer, const at::Tensor& mask) { layer.rehearsed_ = mask; }
  /// PressState::push() for rows that are a copy already.
  static void push_own(PressState& state, const std::string& name, const at::Tensor& rows, int64_t limit) {
    state.push_own(name, rows, limit);
  }
  static const std::string& spec(const BasePress& press) { return press.spec_; }
  static const std::vector<const BasePress*>& inner(const BasePress& press) { return press.inner_; }

  /// `heads` of equal length, each with a budget of `kept` entries.
  static LayerView view(const Layer& layer, int64_t first_head, int64_t heads, int64_t kept) {
    LayerView view(layer, first_head, heads, layer.length(first_head), parts(layer).needs);
    view.kept_ = std::min(kept, view.entries_);
    return view;
  }

  static const Layer& layer_of(const LayerView& view) { return *view.layer_; }
  /// Scorer::update(), with the activations of the step's tokens.
  static at::Tensor updated_tally(LayerView view, const Scorer& scorer);

  /// The step's own entries, read from its activations.
  static LayerView entering(const Layer& layer) {
    LayerView view(layer, 0, layer.heads(), layer.tokens(), parts(layer).needs);
    view.entering_ = true;
    return view;
  }
};

}  // namespace kvpress::detail
