#include <kvpress/press/editing.hpp>
#include <kvpress/press/scoring.hpp>

namespace kvpress::detail {

Layer& LayerForwards::self() { return static_cast<Layer&>(*this); }
const Layer& LayerForwards::self() const { return static_cast<const Layer&>(*this); }

int64_t LayerForwards::basis(int64_t head) const { return scoring::basis(self(), head); }
void LayerForwards::rebase(std::optional<Budget> applied) { scoring::rebase(self(), applied); }

Pins LayerForwards::pins(const Scorer& scorer, int64_t head, int64_t kept) const {
  return scoring::pins(self(), scorer, head, kept);
}

ops::Quota LayerForwards::quota(int64_t head, Pins pins, int64_t kept) const {
  return scoring::quota(self(), head, pins, kept);
}

at::Tensor LayerForwards::pack(const std::function<at::Tensor(const LayerView&)>& compute,
                               std::optional<Budget> budget) const {
  return scoring::pack(self(), compute, budget);
}

std::vector<at::Tensor> LayerForwards::unpack(const at::Tensor& packed) const {
  return scoring::unpack(self(), packed);
}

at::Tensor LayerForwards::mean_by_position(const at::Tensor& packed) const {
  return scoring::mean_by_position(self(), packed);
}

at::Tensor LayerForwards::score(const Scorer& scorer, std::optional<Budget> budget) const {
  return scoring::score(self(), scorer, budget);
}

at::Tensor LayerForwards::score_entering(const Scorer& scorer) const { return scoring::score_entering(self(), scorer); }
void LayerForwards::store_scores(const Scorer& scorer) { scoring::store_scores(self(), scorer); }
at::Tensor LayerForwards::rank_of_newest(const Scorer& scorer) const { return scoring::rank_of_newest(self(), scorer); }
at::Tensor LayerForwards::mask(const Selection& selection) const { return scoring::mask(self(), selection); }

Layer LayerForwards::with_earlier(const at::Tensor& queries, const at::Tensor& hidden_states) const {
  return scoring::with_earlier(self(), queries, hidden_states);
}

void LayerForwards::evict_below(const at::Tensor& scores, double threshold, int64_t tail, std::string_view source) {
  editing::evict_below(self(), scores, threshold, tail, source);
}

void LayerForwards::set_values(int64_t head, const at::Tensor& values) { editing::set_values(self(), head, values); }

void LayerForwards::mask_key_channels(int64_t head, const at::Tensor& channels) {
  editing::mask_key_channels(self(), head, channels);
}

void LayerForwards::renumber() { editing::renumber(self()); }

}  // namespace kvpress::detail
