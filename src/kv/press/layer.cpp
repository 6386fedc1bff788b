#include "press/selection.hpp"

namespace kvpress {

using detail::CachePart;
using detail::LayerAccess;

Layer::Layer(std::shared_ptr<const detail::LayerParts> parts, Phase phase, Activations activations)
    : parts_(std::move(parts)), phase_(phase), activations_(std::move(activations)) {}

const ModelInfo& Layer::model() const { return *parts_->model; }
int64_t Layer::index() const { return parts_->index; }
const HeadShape& Layer::shape() const { return parts_->shape; }
at::Device Layer::device() const { return parts_->cache->tail().device(); }
RowFormat Layer::format() const { return parts_->cache->tail().format(); }
int64_t Layer::column_count() const { return std::ssize(parts_->cache->tail().columns()); }
int64_t Layer::next_position() const { return parts_->next_position; }
int64_t Layer::heads() const { return parts_->shape.kv_heads; }
int64_t Layer::length(int64_t head) const { return parts_->cache->open_length(head); }
PressState& Layer::state() { return *parts_->state; }

int64_t Layer::kept(Budget budget, int64_t head) const {
  const int64_t basis = scoring::basis(*this, head);
  const detail::ChunkShare& share = parts_->share;
  if (share.total == 0 || !budget.as_count()) return budget.kept(basis);
  // Rounding the running total meets the budget exactly.
  const auto up_to = [&](int64_t tokens) {
    return (budget.kept(share.total) * tokens + share.total - 1) / share.total;
  };
  return std::min(basis, up_to(share.end) - up_to(share.begin));
}

bool Layer::exceeds(Budget budget) const {
  for (int64_t head = 0; head < heads(); ++head) {
    if (length(head) > kept(budget, head)) return true;
  }
  return false;
}

LayerView Layer::view(int64_t head) const { return LayerAccess::view(*this, head, 1, length(head)); }

std::vector<LayerView> Layer::views(std::optional<Budget> budget) const {
  const std::vector<int64_t> lengths = LayerAccess::lengths(*this);
  const int64_t together = std::ranges::count(lengths, lengths[0]) == heads() ? heads() : 1;
  std::vector<LayerView> result;
  for (int64_t head = 0; head < heads(); head += together) {
    const int64_t allowed = budget ? kept(*budget, head) : lengths[head];
    result.push_back(LayerAccess::view(*this, head, together, allowed));
  }
  return result;
}

at::Tensor Layer::positions() const { return LayerAccess::tail(*this).packed(CachePart::positions).to(at::kLong); }

at::Tensor Layer::column(std::string_view name) {
  CachePart& tail = LayerAccess::tail(*this);
  return tail.packed(tail.column(name));
}

void Layer::set_column(std::string_view name, const at::Tensor& packed) {
  CachePart& tail = LayerAccess::tail(*this);
  tail.write_packed(tail.column(name), packed);
}

void Layer::keep(const Selection& selection) {
  if (rehearsed_.defined()) return keep(scoring::mask(*this, selection));
  const Selection visible = detail::within_window(*this, selection);
  LayerAccess::tail(*this).keep(detail::top_of(*this, visible), detail::nan_message(*this, selection.source));
}

void Layer::keep(const at::Tensor& mask) {
  if (rehearsed_.defined()) {
    rehearsed_.logical_and_(mask);
  } else {
    LayerAccess::tail(*this).keep(mask.contiguous());
  }
}

void Layer::warn(const std::string& message) const {
  std::vector<std::string>& warnings = *parts_->warnings;
  if (std::ranges::find(warnings, message) == warnings.end()) warnings.push_back(message);
}

}  // namespace kvpress
