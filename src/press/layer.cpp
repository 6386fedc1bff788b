#include <kvpress/ops/attention.hpp>
#include <kvpress/ops/rows.hpp>

#include "core/fail.hpp"
#include "press/scoring.hpp"

namespace kvpress {
namespace {

using detail::fail;
using detail::LayerCache;

std::vector<int64_t> lengths_of(const Layer& layer) {
  std::vector<int64_t> lengths(layer.heads());
  for (int64_t head = 0; head < layer.heads(); ++head) lengths[head] = layer.length(head);
  return lengths;
}

/// If `now` covers only the last of the step's `tokens`, nothing earlier adjoins it.
at::Tensor joined(const at::Tensor& earlier, const at::Tensor& now, int64_t tokens) {
  const bool adjoins = earlier.defined() && now.defined() && now.size(0) >= tokens;
  return adjoins ? at::cat({earlier.to(now.options()), now}) : now;
}

}  // namespace

at::Tensor detail::attention_from_newest(const Layer& layer) {
  return ops::received_attention(layer.activations().queries.slice(0, -1), layer.next_position() - 1,
                                 layer.parts_.cache->rows(), attention_options(layer.model(), layer.index()))
      .mean(0);
}

void detail::evict_tokens_below(Layer& layer, const at::Tensor& scores, double threshold, int64_t first,
                                std::string_view source) {
  const int64_t tail = layer.next_position() - first;
  if (tail <= layer.parts_.cache->unbroken_tail()) return layer.evict_below(scores, threshold, tail, source);

  if (scores.isnan().any().item<bool>()) throw InputError(layer.nan_message(source));
  // One column before the scores and one after them stand for all older and all newer tokens.
  const at::Tensor goes = at::constant_pad_nd(scores < static_cast<float>(threshold), {1, 1});
  std::vector<at::Tensor> masks = layer.unpack((layer.positions() - (first - 1)).clamp(0, scores.size(1) + 1));
  for (int64_t head = 0; head < layer.heads(); ++head) masks[head] = goes[head].index_select(0, masks[head]);
  layer.keep(~at::cat(masks));
}

void detail::check_pins(const Layer& layer, std::string_view source, Pins pins, int64_t kept) {
  const int64_t sinks = layer.first_visible() > 0 ? 0 : std::max<int64_t>(0, pins.sinks - layer.protected_entries());
  const int64_t pinned = sinks + pins.recent;
  const int64_t candidates = std::min(layer.basis(0), layer.next_position() - layer.first_visible());
  if (pinned == 0 || pinned < kept || kept >= candidates) return;
  layer.warn(fmt::format(
      "the sinks and the recent window that {} always keeps took its whole budget in a compression, so its scores "
      "chose nothing and the answer may loop; raise the budget or shrink the window",
      source));
}

void detail::check_pins(const Layer& layer, const Scorer& scorer, Pins pins, int64_t kept) {
  if (scorer.pins_every_entry()) pins.recent = 0;
  check_pins(layer, scorer.press_name(), pins, kept);
}

Layer::Layer(const detail::LayerParts& parts, Phase phase, Activations activations)
    : parts_(parts), phase_(phase), activations_(std::move(activations)) {}

void Layer::warn(const std::string& message) const {
  std::vector<std::string>& warnings = *parts_.warnings;
  if (std::ranges::find(warnings, message) == warnings.end()) warnings.push_back(message);
}

void Layer::rebase(std::optional<Budget> applied) {
  // If earlier steps evicted, the lengths say nothing about this press's share of the tokens seen.
  const bool whole_context = tokens() == next_position() || tokens() == 0;
  std::vector<int64_t> next(heads());
  for (int64_t head = 0; head < heads(); ++head) {
    next[head] = whole_context ? length(head) - protected_entries() : applied ? kept(*applied, head) : basis(head);
  }
  basis_ = std::move(next);
}

bool Layer::exceeds(Budget budget) const {
  for (int64_t head = 0; head < heads(); ++head) {
    if (length(head) > protected_entries() + kept(budget, head)) return true;
  }
  return false;
}

Pins Layer::pins(const Scorer& scorer, int64_t head, int64_t kept) const {
  LayerView one = view(head);
  one.kept_ = std::min(kept, one.entries_);
  return one.pins(scorer);
}

ops::Quota Layer::quota(int64_t head, Pins pins, int64_t kept) const {
  return detail::make_quota(length(head), protected_entries(), pins, kept);
}

LayerView Layer::view(int64_t head) const { return {*this, head, 1, length(head), parts_.needs}; }

std::vector<LayerView> Layer::views(std::optional<Budget> budget) const {
  const std::vector<int64_t> lengths = lengths_of(*this);
  const int64_t together = std::ranges::count(lengths, lengths[0]) == heads() ? heads() : 1;
  std::vector<LayerView> result;
  for (int64_t head = 0; head < heads(); head += together) {
    result.push_back({*this, head, together, lengths[head], parts_.needs});
    if (budget) result.back().kept_ = std::min(lengths[head], protected_entries() + kept(*budget, head));
  }
  return result;
}

at::Tensor Layer::pack(const std::function<at::Tensor(const LayerView&)>& compute, std::optional<Budget> budget) const {
  std::vector<at::Tensor> parts;
  for (const LayerView& part : views(budget)) parts.push_back(compute(part).reshape({-1}));
  return parts.size() == 1 ? parts[0].contiguous() : at::cat(parts);
}

std::vector<at::Tensor> Layer::unpack(const at::Tensor& packed) const {
  return packed.split_with_sizes(lengths_of(*this));
}

at::Tensor Layer::positions() const { return parts_.cache->packed(LayerCache::positions).to(at::kLong); }

at::Tensor Layer::mean_by_position(const at::Tensor& packed) const {
  return detail::mean_by_position(packed, positions(), next_position());
}

at::Tensor Layer::score(const Scorer& scorer, std::optional<Budget> budget) const {
  const at::Tensor scores = pack([&](const LayerView& part) { return part.score(scorer); }, budget);
  return scorer.needs().same_for_all_heads && views().size() > 1 ? mean_by_position(scores) : scores;
}

at::Tensor Layer::with_pins(const Scorer& scorer) const {
  at::Tensor scores = score(scorer).clone();
  const std::vector<at::Tensor> parts = unpack(scores);
  for (int64_t head = 0; head < heads(); ++head) {
    const ops::Quota pinned = quota(head, pins(scorer, head, length(head)), length(head));
    parts[head].slice(0, 0, pinned.first).fill_(INFINITY);
    parts[head].slice(0, length(head) - pinned.last).fill_(INFINITY);
  }
  return scores;
}

/// [heads, tokens]: the values of this step's tokens, and infinity for those that a head has lost.
at::Tensor Layer::by_token(const at::Tensor& packed) const {
  std::vector<at::Tensor> parts = unpack(packed);
  if (tokens() <= parts_.cache->unbroken_tail()) {
    for (at::Tensor& part : parts) part = part.slice(0, -tokens());
    return at::stack(parts);
  }
  // Slot 0 takes the entries of earlier steps.
  const std::vector<at::Tensor> slots = unpack((positions() - (next_position() - tokens() - 1)).clamp_min(0));
  const at::Tensor table = at::full({heads(), tokens() + 1}, INFINITY, packed.options());
  for (int64_t head = 0; head < heads(); ++head) table[head].scatter_(0, slots[head], parts[head]);
  return table.slice(1, 1);
}

at::Tensor Layer::score_entering(const Scorer& scorer) const {
  const int64_t count = tokens();
  const Pins pinned = scorer.pins({next_position(), count, next_position()});
  if (!scorer.needs().entrywise || pinned.recent > 0) return by_token(with_pins(scorer));
  LayerView entering(*this, 0, heads(), count, parts_.needs);
  entering.entering_ = true;
  at::Tensor scores = entering.score(scorer);
  const int64_t leading = std::max(pinned.sinks, protected_tokens()) - (next_position() - count);
  if (leading <= 0) return scores;
  scores = scores.clone();
  scores.slice(1, 0, leading).fill_(INFINITY);
  return scores;
}

void Layer::store_scores(const Scorer& scorer) {
  LayerView entering(*this, 0, heads(), tokens(), parts_.needs);
  entering.entering_ = true;
  parts_.cache->write_tail(parts_.cache->column(scorer.spec_), entering.score(scorer));
}

at::Tensor Layer::rank_of_newest(const Scorer& scorer) const {
  const size_t stored = parts_.cache->find_column(scorer.spec_);
  const bool pinned = protected_entries() > 0 || scorer.pins({next_position(), 1, next_position()}).sinks > 0;
  if (stored != 0 && !pinned) return ops::rank_of_last(parts_.cache->plane(stored), parts_.cache->segments());
  return ops::rank_of_last(with_pins(scorer), detail::packed_segments(lengths_of(*this)));
}

ops::TopK Layer::top(const Selection& selection) const {
  for (const ops::Quota& own : selection.quotas) {
    if (own.first < protected_entries()) fail("{} would evict protected entries; use Layer::quota()", selection.source);
  }
  const auto segments = parts_.cache->segments();
  return {selection.scores, segments, selection.quotas, selection.shared, parts_.cache->plane(LayerCache::positions)};
}

std::string Layer::nan_message(std::string_view source) const {
  return fmt::format("{} gave a NaN score in layer {}", source, index());
}

at::Tensor Layer::mask(const Selection& selection) const {
  const ops::Selected selected = ops::select(top(detail::within_window(*this, selection)));
  if (selected.nan_found.item<int64_t>() != 0) throw InputError(nan_message(selection.source));
  return selected.keep;
}

at::Tensor Layer::column(std::string_view name) { return parts_.cache->packed(parts_.cache->column(name)); }

void Layer::set_column(std::string_view name, const at::Tensor& packed) {
  parts_.cache->write_packed(parts_.cache->column(name), packed);
}

Layer Layer::with_earlier(const at::Tensor& queries, const at::Tensor& hidden_states) const {
  Layer longer = *this;
  longer.activations_.queries = joined(queries, activations_.queries, tokens());
  longer.activations_.hidden_states = joined(hidden_states, activations_.hidden_states, tokens());
  return longer;
}

void Layer::keep(const Selection& selection) {
  parts_.cache->keep(top(detail::within_window(*this, selection)), nan_message(selection.source));
}

void Layer::keep(const at::Tensor& mask) {
  parts_.cache->keep(protected_entries() > 0 ? mask | (positions() < protected_tokens()) : mask.contiguous());
}

void Layer::evict_below(const at::Tensor& scores, double threshold, int64_t tail, std::string_view source) {
  parts_.cache->evict_tail(tail, ops::masked_key_indices(scores, static_cast<float>(threshold)), nan_message(source));
}

at::Tensor Layer::head_rows(size_t plane, int64_t head) const {
  const ops::Segment segment = parts_.cache->segments()[head];
  return parts_.cache->plane(plane).narrow(0, segment.offset, segment.length);
}

void Layer::set_values(int64_t head, const at::Tensor& values) {
  head_rows(LayerCache::values, head).copy_(ops::encode_rows(values, parts_.cache->format()));
}

void Layer::mask_key_channels(int64_t head, const at::Tensor& channels) {
  head_rows(LayerCache::keys, head)
      .copy_(ops::encode_rows(view(head).keys()[0].masked_fill(channels, 0), parts_.cache->format()));
}

void Layer::renumber() {
  const size_t column = parts_.cache->column(detail::rope_offset_column);
  for (int64_t head = 0; head < heads(); ++head) {
    const LayerView own = view(head);
    const at::Tensor old_offsets = head_rows(column, head);
    const at::Tensor wanted =
        at::arange(next_position() - length(head), next_position(), own.options().dtype(at::kLong));
    const at::Tensor offsets = wanted - own.positions()[0];
    const at::Tensor keys = parts_.rope->shift(own.keys()[0], offsets - old_offsets);
    head_rows(LayerCache::keys, head).copy_(ops::encode_rows(keys, parts_.cache->format()));
    old_offsets.copy_(offsets);
  }
}

}  // namespace kvpress
