#pragma once

#include <kvpress/cache/layer_cache.hpp>
#include <kvpress/cache/press_state.hpp>
#include <kvpress/core/budget.hpp>
#include <kvpress/press/layer_view.hpp>
#include <string_view>

namespace kvpress {

/// Which entries stay: each head's quota, and then the `shared` highest scores of the rest, in any head.
struct Selection {
  at::Tensor scores;  ///< Packed
  std::vector<ops::Quota> quotas;
  int64_t shared = 0;
  std::string_view source;  ///< The press to name if a score is NaN.
};

namespace detail {

/// What a session lends to a Layer.
struct LayerParts {
  LayerCache* cache;
  PressState* state;
  std::vector<std::string>* warnings;
  const ModelInfo* model;
  const Rope* rope;
  int64_t index;
  int64_t next_position;
  int64_t protected_tokens;
  uint64_t seed;
  Needs needs;
  int64_t protected_gone;  ///< Protected tokens that have left the layer's sliding window, and the cache.
};

/// The float32 column that holds, for renumbered keys, how far each was moved from its token's position.
constexpr std::string_view rope_offset_column = "rope_offset";

/// Packed: the attention that the newest token pays each entry, as the mean over its group. All heads take one op,
/// whatever their lengths.
at::Tensor attention_from_newest(const Layer& layer);

/// Like Layer::evict_below(), but the scores are those of tokens, from position `first` on, which heads may have lost.
void evict_tokens_below(Layer& layer, const at::Tensor& scores, double threshold, int64_t first,
                        std::string_view source);

/// Warns if `pins` fill a budget of `kept` unprotected entries, so that the scores of `source` choose nothing.
void check_pins(const Layer& layer, std::string_view source, Pins pins, int64_t kept);
void check_pins(const Layer& layer, const Scorer& scorer, Pins pins, int64_t kept);

}  // namespace detail

/// One sequence's cache in one layer, as a press sees and edits it. A "packed" tensor is [entries], with the heads'
/// entries one after another.
class Layer {
 public:
  Layer(const detail::LayerParts& parts, Phase phase, Activations activations);

  const ModelInfo& model() const { return *parts_.model; }
  int64_t index() const { return parts_.index; }
  at::Device device() const { return parts_.cache->device(); }
  Phase phase() const { return phase_; }
  /// In this step.
  int64_t tokens() const { return activations_.keys.defined() ? activations_.keys.size(0) : 0; }
  int64_t next_position() const { return parts_.next_position; }
  /// The oldest position that the next token can attend to: 0, unless the layer has a sliding window. A Selection
  /// spends no budget on older entries.
  int64_t first_visible() const { return model().layers[index()].first_visible(next_position()); }
  /// The step's keys and values, and as much of the rest as the press asks for in needs().
  const Activations& activations() const { return activations_; }
  PressState& state() { return *parts_.state; }
  /// Tells the user something, once for each session.
  void warn(const std::string& message) const;

  int64_t heads() const { return parts_.cache->heads(); }
  int64_t length(int64_t head) const { return parts_.cache->segments()[head].length; }
  /// The leading entries of each head that the caller protects. They stay, on top of any budget.
  int64_t protected_entries() const { return protected_tokens() - parts_.protected_gone; }

  /// What a ratio is taken of: the unprotected tokens seen, unless rebase() changed it.
  int64_t basis(int64_t head) const { return basis_.empty() ? next_position() - protected_tokens() : basis_[head]; }
  /// Makes later ratios apply to what a press with the budget `applied` has left.
  void rebase(std::optional<Budget> applied);
  /// The unprotected entries that `budget` allows a head. It may hold fewer.
  int64_t kept(Budget budget, int64_t head) const { return budget.kept(basis(head)); }
  bool exceeds(Budget budget) const;
  Pins pins(const Scorer& scorer, int64_t head, int64_t kept) const;
  /// The protected entries, then `kept` more: pins first, the best scores for the rest.
  ops::Quota quota(int64_t head, Pins pins, int64_t kept) const;

  /// One view of all heads if their lengths are equal, else one for each.
  std::vector<LayerView> views(std::optional<Budget> budget = {}) const;
  LayerView view(int64_t head) const;
  /// Packs what `compute` gives for each of views(): [heads, entries].
  at::Tensor pack(const std::function<at::Tensor(const LayerView&)>& compute, std::optional<Budget> budget = {}) const;
  /// The heads' parts of a packed tensor.
  std::vector<at::Tensor> unpack(const at::Tensor& packed) const;
  at::Tensor positions() const;  ///< Packed, int64
  /// Replaces each packed value with the mean over the heads that hold its token.
  at::Tensor mean_by_position(const at::Tensor& packed) const;

  at::Tensor score(const Scorer& scorer, std::optional<Budget> budget = {}) const;  ///< Packed
  /// [heads, tokens]: the scores of this step's tokens, infinite where they are pinned or protected. A token that is
  /// already evicted has some score that is not NaN.
  at::Tensor score_entering(const Scorer& scorer) const;
  /// Scores this step's entries with an entrywise scorer and stores the result. Call it on every step or on none.
  void store_scores(const Scorer& scorer);
  /// [heads], float32: how many of a head's entries are pinned or score higher than its newest.
  at::Tensor rank_of_newest(const Scorer& scorer) const;
  /// Packed, bool.
  at::Tensor mask(const Selection& selection) const;

  /// A float32 value for each entry, packed, which stays with it. New entries have 0.
  at::Tensor column(std::string_view name);
  void set_column(std::string_view name, const at::Tensor& packed);

  /// This layer with the queries and hidden states of earlier steps put before this step's. Either may be undefined.
  Layer with_earlier(const at::Tensor& queries, const at::Tensor& hidden_states) const;

  // Edits.
  void keep(const Selection& selection);
  /// `mask` is packed, bool. Protected entries stay regardless.
  void keep(const at::Tensor& mask);
  /// Evicts, in place, the entries whose `scores` ([heads, count]) are below `threshold`. The first score is that of
  /// the entry `tail` rows before the end.
  void evict_below(const at::Tensor& scores, double threshold, int64_t tail, std::string_view source);
  /// `values` is [entries, dim].
  void set_values(int64_t head, const at::Tensor& values);
  /// Zeroes the key channels that `channels` ([dim], bool) marks.
  void mask_key_channels(int64_t head, const at::Tensor& channels);
  /// Re-rotates each head's keys as if its entries were the most recent tokens, without gaps.
  void renumber();

 private:
  friend class LayerView;
  friend at::Tensor detail::attention_from_newest(const Layer& layer);
  friend void detail::evict_tokens_below(Layer& layer, const at::Tensor& scores, double threshold, int64_t first,
                                         std::string_view source);

  int64_t protected_tokens() const { return std::min(parts_.protected_tokens, next_position()); }
  at::Tensor by_token(const at::Tensor& packed) const;
  ops::TopK top(const Selection& selection) const;
  std::string nan_message(std::string_view source) const;
  at::Tensor with_pins(const Scorer& scorer) const;
  at::Tensor head_rows(size_t plane, int64_t head) const;

  detail::LayerParts parts_;
  Phase phase_;
  Activations activations_;
  std::vector<int64_t> basis_;
};

}  // namespace kvpress
