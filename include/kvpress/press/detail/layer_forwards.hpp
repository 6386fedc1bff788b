#pragma once

#include <kvpress/core/budget.hpp>
#include <kvpress/ops/select.hpp>
#include <kvpress/press/layer_view.hpp>
#include <string_view>

namespace kvpress {

struct Selection;

namespace detail {

/// Lets a Layer call the functions of scoring.hpp and editing.hpp as methods: `layer.score(scorer)` is
/// `scoring::score(layer, scorer)`. Released presses are written so.
class LayerForwards {
 public:
  int64_t basis(int64_t head) const;
  void rebase(std::optional<Budget> applied);
  Pins pins(const Scorer& scorer, int64_t head, int64_t kept) const;
  ops::Quota quota(int64_t head, Pins pins, int64_t kept) const;
  at::Tensor pack(const std::function<at::Tensor(const LayerView&)>& compute, std::optional<Budget> budget = {}) const;
  std::vector<at::Tensor> unpack(const at::Tensor& packed) const;
  at::Tensor mean_by_position(const at::Tensor& packed) const;
  at::Tensor score(const Scorer& scorer, std::optional<Budget> budget = {}) const;
  at::Tensor score_entering(const Scorer& scorer) const;
  void store_scores(const Scorer& scorer);
  at::Tensor rank_of_newest(const Scorer& scorer) const;
  at::Tensor mask(const Selection& selection) const;
  Layer with_earlier(const at::Tensor& queries, const at::Tensor& hidden_states) const;

  void evict_below(const at::Tensor& scores, double threshold, int64_t tail, std::string_view source);
  void set_values(int64_t head, const at::Tensor& values);
  void mask_key_channels(int64_t head, const at::Tensor& channels);
  void renumber();

 private:
  friend class kvpress::Layer;
  LayerForwards() = default;

  Layer& self();
  const Layer& self() const;
};

}  // namespace detail
}  // namespace kvpress
