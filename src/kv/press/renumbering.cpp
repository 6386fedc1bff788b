#include <kvpress/ops/rows.hpp>
#include <numbers>

#include "press/selection.hpp"

namespace kvpress {
namespace {

using detail::CachePart;

/// Packed, int64: how far each entry of `part` must move for its head's entries in all `parts` to have no gaps, and to
/// start at `first_places`.
at::Tensor wanted_offsets(const CachePart& part, std::span<CachePart* const> parts,
                          std::span<const int64_t> first_places) {
  std::vector<at::Tensor> heads;
  for (int64_t head = 0; head < part.heads(); ++head) {
    const at::Tensor own = part.head_rows(CachePart::positions, head);
    at::Tensor places = at::arange(own.size(0), own.options().dtype(at::kLong)) + first_places[head];
    for (const CachePart* const other : parts) {
      if (other != &part) places += at::searchsorted(other->head_rows(CachePart::positions, head), own);
    }
    heads.push_back(places - own);
  }
  return at::cat(heads);
}

/// Moves each RoPE pair to the nearest point of a grid in log radius and angle, whose cells are a little wider than
/// the noise of rounding to `type`. So a key that was on the grid, then turned, rounded and turned back, is on the same
/// point again.
at::Tensor snap_to_polar_grid(const at::Tensor& keys, int64_t pairs, RowType type) {
  const double cells_in_a_turn = type == RowType::bfloat16 ? 640 : 5120;
  const double cell = 2 * std::numbers::pi / cells_in_a_turn;
  const at::Tensor first = keys.slice(-1, 0, pairs);
  const at::Tensor second = keys.slice(-1, pairs, 2 * pairs);
  const at::Tensor radius = ((at::hypot(first, second).log() / cell).round() * cell).exp();
  const at::Tensor angle = (at::atan2(second, first) / cell).round() * cell;
  return at::cat({radius * angle.cos(), radius * angle.sin(), keys.slice(-1, 2 * pairs)}, -1);
}

/// `rows` of keys that were moved by the offsets `from`, as moved by `to`.
at::Tensor moved_keys(const at::Tensor& rows, RowFormat format, const Rope& rope, const at::Tensor& from,
                      const at::Tensor& to) {
  at::Tensor keys = ops::decode_rows(rows, format);
  if (format.bits() == 16) {
    // Turning on from the rounded key would add an error each time.
    keys = snap_to_polar_grid(rope.shift(keys, -from.to(at::kDouble)), rope.frequencies().size(0), format.type);
    keys = rope.shift(keys, to.to(at::kDouble));
  } else {
    keys = rope.shift(keys, to - from);
  }
  return at::where((to == from).unsqueeze(1), rows, ops::encode_rows(keys, format));
}

}  // namespace

void editing::renumber(Layer& layer) {
  const detail::LayerParts& lent = detail::LayerAccess::parts(layer);
  detail::LayerCache& cache = *lent.cache;
  cache.refreeze();
  std::vector<int64_t> first_places(layer.heads(), layer.next_position());
  for (const CachePart* const part : cache.parts()) {
    for (int64_t head = 0; head < layer.heads(); ++head) first_places[head] -= part->segments()[head].length;
  }

  // A rounded key cannot turn without being rounded again.
  std::vector<at::Tensor> must_move;
  for (const CachePart& part : cache.rounded()) {
    const at::Tensor offsets = wanted_offsets(part, cache.parts(), first_places);
    const size_t column = part.find_column(detail::rope_offset_column);
    must_move.push_back((column != 0 ? offsets != part.packed(column) : offsets != 0).cpu());
  }
  cache.make_exact(must_move);

  const std::vector<CachePart*> parts = cache.parts();
  for (CachePart* const part : parts) {
    if (part->calibration()) continue;
    const size_t column = part->column(detail::rope_offset_column);
    const at::Tensor offsets = wanted_offsets(*part, parts, first_places).to(at::kFloat);
    part->write_packed(CachePart::keys, moved_keys(part->packed(CachePart::keys), part->format(), *lent.rope,
                                                   part->packed(column), offsets));
    part->write_packed(column, offsets);
  }
  cache.set_lowest_rope_position(std::ranges::min(first_places));
}

}  // namespace kvpress
