#pragma once

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>

#include <functional>
#include <kvpress/core/linalg.hpp>
#include <kvpress/core/model_info.hpp>
#include <kvpress/core/upload.hpp>
#include <kvpress/press/activations.hpp>

namespace kvpress {

class Layer;
class Scorer;
namespace detail {
struct LayerAccess;
struct LayerParts;
}  // namespace detail

/// Entries that stay whatever their score. Where they exceed the budget, the budget wins: sinks first, then the newest.
struct Pins {
  int64_t sinks = 0;
  int64_t recent = 0;
};

/// What a scorer's pins may depend on.
struct Extent {
  int64_t entries = 0;  ///< In the head.
  int64_t queries = 0;  ///< Recent queries on hand: at most as many as the scorer needs.
  int64_t kept = 0;     ///< The head's budget.
};

/// What a scorer sees: heads of equal length, without padding. That is all of a layer's heads if their lengths are
/// equal, and else one at a time. Tensors are float32 unless stated, and must not be written to.
class LayerView {
 public:
  const ModelInfo& model() const;
  int64_t layer_index() const;
  /// Of the whole layer, which may differ from the model's.
  const HeadShape& shape() const;
  /// What the layer multiplies each query · key by.
  double scale() const;
  const Rope& rope() const;
  at::TensorOptions options() const;

  int64_t first_head() const { return first_head_; }
  int64_t heads() const { return heads_; }
  int64_t entries() const { return entries_; }
  /// The budget of each head; all its entries if there is none.
  int64_t kept() const { return kept_; }
  /// The number of tokens seen.
  int64_t next_position() const;

  at::Tensor keys() const;              ///< [heads, entries, dim], as attention reads them
  at::Tensor keys_before_rope() const;  ///< [heads, entries, dim]
  at::Tensor values() const;            ///< [heads, entries, dim]
  at::Tensor positions() const;         ///< [heads, entries], int64: each entry's token. Heads may hold different ones.
  /// [heads, entries]: what the scorer's update() last gave each entry, and 0 for a new one. Needs Needs::tally.
  at::Tensor tally() const;

  // keys() and values() copy a cache that is not float32. These three need no copy of the whole.
  at::Tensor key_norms() const;    ///< [heads, entries]
  at::Tensor value_norms() const;  ///< [heads, entries]
  /// Calls `compute` on one run of entries after another, for their keys, values and positions, and joins the results
  /// along their last dimension.
  at::Tensor in_blocks(const std::function<at::Tensor(const LayerView& block)>& compute) const;

  // The next seven need Needs::queries, and cover the last query_count() tokens.
  int64_t query_count() const;
  at::Tensor query_positions() const;      ///< [queries], int64
  at::Tensor queries() const;              ///< [heads, group, queries, dim], as attention used them
  at::Tensor queries_before_rope() const;  ///< [heads, group, queries, dim]
  /// [heads, group, entries]: attention weights over this view's entries, summed over the queries. If a span that
  /// the view leaves out starts the sequence, its first entries, the attention sinks, take their share of the softmax.
  at::Tensor received_attention() const;
  /// The same with the highest weight from any query, in place of the sum.
  at::Tensor peak_attention() const;
  /// Calls `visit` with the weights ([heads, group, some queries, entries]) of one run of queries after another.
  void for_attention_tiles(const std::function<void(int64_t first_query, const at::Tensor& weights)>& visit) const;

  at::Tensor hidden_states() const;      ///< [tokens, hidden]; for an entrywise scorer, one for each entry
  at::Tensor output_projection() const;  ///< [heads, group, dim, hidden]

  /// This view's part of `per_head` ([kv heads, ...]), on its device.
  at::Tensor own_heads(const at::Tensor& per_head) const;
  /// On the CPU, and seeded by `seed`, the session's seed and the view's place: a run repeats on any device.
  at::Generator generator(int64_t seed = 0) const;

  // For wrappers.
  LayerView with_last_queries(int64_t count) const;
  at::Tensor score(const Scorer& scorer) const;
  Pins pins(const Scorer& scorer) const;
  /// [heads, entries], bool: the pinned entries and then the highest `scores`, `count` in each head.
  at::Tensor best(const at::Tensor& scores, Pins pins, int64_t count) const;
  /// The entries [begin, end) with a budget of `kept`. If they are the step's own tokens, so are the activations,
  /// which a wrapper asks for with Needs::for_slices().
  LayerView slice(int64_t begin, int64_t end, int64_t kept) const;
  /// The entries at `indices` ([heads, count], int64, rising), with a budget of `kept`.
  LayerView subset(const at::Tensor& indices, int64_t kept) const;

 private:
  friend struct detail::LayerAccess;
  LayerView(const Layer& layer, int64_t first_head, int64_t heads, int64_t entries, const Needs& needs);

  at::Tensor stored(size_t plane) const;
  at::Tensor checked(const at::Tensor& result, const char* what) const;
  at::Tensor vectors(size_t plane) const;
  at::Tensor norms(size_t plane) const;
  at::Tensor gathered_attention(bool peak) const;
  at::Tensor recent(const at::Tensor& activations, int64_t wanted, const char* what) const;
  at::Tensor token_major_queries() const;

  const Layer* layer_;
  Needs needs_;
  const Scorer* scorer_ = nullptr;  ///< The one that is being shown this view
  int64_t first_head_;
  int64_t heads_;
  int64_t first_entry_ = 0;
  int64_t entries_;
  int64_t kept_;
  at::Tensor indices_;     ///< If defined, the entries are these and not a range.
  bool entering_ = false;  ///< The entries are the step's own, and are read from its activations.
  int64_t first_token_;    ///< The positions whose activations are on hand.
  int64_t end_token_;
};

}  // namespace kvpress
