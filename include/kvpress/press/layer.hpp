#pragma once

#include <kvpress/cache/press_state.hpp>
#include <kvpress/core/budget.hpp>
#include <kvpress/ops/cached_heads.hpp>
#include <kvpress/ops/select.hpp>
#include <kvpress/ops/threshold.hpp>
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

/// What a press gets to read and edit: one sequence's entries in one layer. Under a ratio these are the entries of the
/// span that is being fed, and under a budget or while decoding, those of all spans that are not protected. Protected
/// entries are never among them.
///
/// A "packed" tensor is [entries], with the heads' entries one after another. scoring.hpp and editing.hpp have the
/// functions that build on this class.
class Layer {
 public:
  Layer(std::shared_ptr<const detail::LayerParts> parts, Phase phase, Activations activations);

  // Where and when.
  const ModelInfo& model() const;
  int64_t index() const;
  /// This layer's, which may differ from the model's.
  const HeadShape& shape() const;
  double scale() const { return model().scale_of(index()); }
  at::Device device() const;
  /// Of the keys and values that are not rounded.
  RowFormat format() const;
  Phase phase() const { return phase_; }
  /// In this step.
  int64_t tokens() const { return activations_.keys.defined() ? activations_.keys.size(0) : 0; }
  int64_t next_position() const;
  /// The oldest position that the next token can attend to: 0, unless the layer has a sliding window. A Selection
  /// spends no budget on older entries.
  int64_t first_visible() const { return model().layers[index()].first_visible(next_position()); }

  // How much there is, and how much may stay.
  int64_t heads() const;
  int64_t length(int64_t head) const;
  /// The entries that `budget` allows a head. It may hold fewer.
  int64_t kept(Budget budget, int64_t head) const;
  bool exceeds(Budget budget) const;

  // Reading.
  /// One view of all heads if their lengths are equal, else one for each.
  std::vector<LayerView> views(std::optional<Budget> budget = {}) const;
  LayerView view(int64_t head) const;
  at::Tensor positions() const;  ///< Packed, int64
  /// The step's keys and values, and as much of the rest as the press asks for in needs().
  const Activations& activations() const { return activations_; }

  // Remembering.
  PressState& state();
  /// A float32 value for each entry, packed, which stays with it. New entries have 0.
  at::Tensor column(std::string_view name);
  void set_column(std::string_view name, const at::Tensor& packed);
  int64_t column_count() const;

  // Acting.
  void keep(const Selection& selection);
  /// `mask` is packed, bool.
  void keep(const at::Tensor& mask);
  /// Tells the user something, once for each session.
  void warn(const std::string& message) const;

 private:
  friend struct detail::LayerAccess;

  std::shared_ptr<const detail::LayerParts> parts_;
  Phase phase_;
  Activations activations_;
  std::vector<int64_t> basis_;  ///< From scoring::rebase()
  at::Tensor rehearsed_;        ///< In Runner::rehearse(), the mask that keep() writes to
};

}  // namespace kvpress
