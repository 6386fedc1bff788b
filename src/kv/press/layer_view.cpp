#include <ATen/CPUGeneratorImpl.h>
#include <fmt/ranges.h>

#include <kvpress/ops/attention.hpp>
#include <kvpress/ops/rows.hpp>

#include "core/fail.hpp"
#include "core/hash.hpp"
#include "press/probe_queries.hpp"
#include "press/selection.hpp"

namespace kvpress {
namespace {

using detail::CachePart;
using detail::fail;
using detail::LayerAccess;

/// A tile of attention weights holds about this many.
constexpr int64_t tile_weights(at::DeviceType device) { return int64_t{1} << (device == at::kCPU ? 18 : 22); }
/// A block of keys holds this many floats, which a large GPU's L2 cache can keep.
constexpr int64_t block_floats = int64_t{1} << 22;

at::Tensor undo_rope(const Rope& rope, const at::Tensor& vectors, const at::Tensor& positions) {
  return Rope(rope.frequencies(), 1 / rope.attention_factor()).rotate(vectors, -positions);
}

}  // namespace

LayerView::LayerView(const Layer& layer, int64_t first_head, int64_t heads, int64_t entries, const Needs& needs)
    : layer_(&layer),
      needs_(needs),
      first_head_(first_head),
      heads_(heads),
      entries_(entries),
      kept_(entries),
      first_token_(0),
      end_token_(layer.next_position()) {}

const ModelInfo& LayerView::model() const { return layer_->model(); }
int64_t LayerView::layer_index() const { return layer_->index(); }
const HeadShape& LayerView::shape() const { return layer_->shape(); }
double LayerView::scale() const { return layer_->scale(); }
const Rope& LayerView::rope() const { return *LayerAccess::parts(*layer_).rope; }
at::TensorOptions LayerView::options() const { return at::TensorOptions(layer_->device()).dtype(at::kFloat); }
int64_t LayerView::next_position() const { return layer_->next_position(); }

/// [heads, entries, ...], without a copy where the heads are evenly spaced.
at::Tensor LayerView::stored(size_t plane) const {
  const auto segments = LayerAccess::tail(*layer_).segments().subspan(first_head_, heads_);
  const at::Tensor& all = LayerAccess::tail(*layer_).plane(plane);
  const int64_t spacing = heads_ > 1 ? segments[1].offset - segments[0].offset : 0;
  bool even = !indices_.defined();
  for (int64_t h = 0; h < heads_; ++h) even = even && segments[h].offset == segments[0].offset + h * spacing;
  if (even) {
    return all.narrow(0, segments[0].offset + first_entry_, entries_)
        .unsqueeze(0)
        .as_strided(
            all.dim() == 1 ? at::IntArrayRef{heads_, entries_} : at::IntArrayRef{heads_, entries_, all.size(1)},
            all.dim() == 1 ? at::IntArrayRef{spacing, 1} : at::IntArrayRef{spacing * all.size(1), all.size(1), 1});
  }
  std::vector<at::Tensor> rows;
  for (int64_t h = 0; h < heads_; ++h) {
    const at::Tensor own = all.narrow(0, segments[h].offset, segments[h].length);
    rows.push_back(indices_.defined() ? own.index_select(0, indices_[h]) : own.narrow(0, first_entry_, entries_));
  }
  return at::stack(rows);
}

at::Tensor LayerView::vectors(size_t plane) const {
  if (!entering_) return ops::decode_rows(stored(plane), LayerAccess::tail(*layer_).format());
  const Activations& now = layer_->activations();
  return (plane == CachePart::keys ? now.keys : now.values).transpose(0, 1).to(at::kFloat);
}

at::Tensor LayerView::keys() const { return vectors(CachePart::keys); }
at::Tensor LayerView::values() const { return vectors(CachePart::values); }

at::Tensor LayerView::norms(size_t plane) const {
  // Only a GPU widens the numbers as it reads them.
  if (layer_->device().is_cpu() || entering_)
    return in_blocks([&](const LayerView& block) { return block.vectors(plane).norm(2, -1); });
  return at::linalg_vector_norm(stored(plane), 2, -1, /*keepdim=*/false, at::kFloat);
}

at::Tensor LayerView::key_norms() const { return norms(CachePart::keys); }
at::Tensor LayerView::value_norms() const { return norms(CachePart::values); }

at::Tensor LayerView::in_blocks(const std::function<at::Tensor(const LayerView&)>& compute) const {
  const int64_t size = std::max<int64_t>(1, block_floats / (heads_ * shape().head_dim));
  if (entering_ || entries_ <= size) return compute(*this);
  std::vector<at::Tensor> parts;
  for (int64_t first = 0; first < entries_; first += size)
    parts.push_back(compute(slice(first, std::min(entries_, first + size), size)));
  return at::cat(parts, -1);
}

at::Tensor LayerView::positions() const {
  if (!entering_) return stored(CachePart::positions).to(at::kLong);
  return at::arange(end_token_ - entries_, end_token_, options().dtype(at::kLong)).expand({heads_, entries_});
}

at::Tensor LayerView::tally() const {
  if (scorer_ == nullptr || !needs_.tally) fail("a scorer that reads its tally must ask for it in needs()");
  const size_t column = LayerAccess::tail(*layer_).find_column(LayerAccess::spec(*scorer_));
  return column != 0 ? stored(column) : at::zeros({heads_, entries_}, options());
}

at::Tensor LayerView::keys_before_rope() const {
  const size_t offsets = entering_ ? 0 : LayerAccess::tail(*layer_).find_column(detail::rope_offset_column);
  return undo_rope(rope(), keys(), offsets != 0 ? positions() + stored(offsets) : positions());
}

/// The last `wanted` rows of `activations` that this view may see.
at::Tensor LayerView::recent(const at::Tensor& activations, int64_t wanted, const char* what) const {
  if (wanted == 0) fail("a press that reads {0} must ask for them in needs(), as Needs::{0}", what);
  if (layer_->tokens() == 0) fail("the press needs {}, but there are none at this point", what);
  const int64_t first_wanted = std::max(first_token_, entering_ ? 0 : end_token_ - wanted);
  const int64_t first_position = next_position() - (activations.defined() ? activations.size(0) : 0);
  // Those of earlier steps are simply gone, but the step's own are missing only if they were not asked for.
  if (first_position > std::max(first_wanted, next_position() - layer_->tokens())) {
    fail(
        "a press reads more {} than it asks for in needs(); a wrapper must include its inner presses' needs, and "
        "call Needs::for_slices() if it slices a view",
        what);
  }
  const int64_t first = std::max(first_position, first_wanted);
  return activations.slice(0, first - first_position, end_token_ - first_position);
}

at::Tensor LayerView::token_major_queries() const {
  const int64_t group = shape().group_size();
  return recent(layer_->activations().queries, needs_.queries, "queries")
      .narrow(1, first_head_ * group, heads_ * group);
}

int64_t LayerView::query_count() const {
  if (needs_.queries == 0 || layer_->tokens() == 0) return 0;
  return recent(layer_->activations().queries, needs_.queries, "queries").size(0);
}

at::Tensor LayerView::query_positions() const {
  return at::arange(end_token_ - query_count(), end_token_, options().dtype(at::kLong));
}

at::Tensor LayerView::queries() const {
  return token_major_queries().to(at::kFloat).transpose(0, 1).unflatten(0, {heads_, shape().group_size()});
}

at::Tensor LayerView::queries_before_rope() const { return undo_rope(rope(), queries(), query_positions()); }

at::Tensor LayerView::received_attention() const { return gathered_attention(false); }
at::Tensor LayerView::peak_attention() const { return gathered_attention(true); }

at::Tensor LayerView::gathered_attention(bool peak) const {
  ops::CachedHeads rows = LayerAccess::tail(*layer_).rows();
  rows.bias.reset();
  const std::optional<detail::SinkEntries> sinks = detail::sealed_sinks(*layer_, first_head_, heads_);
  const int64_t columns = entries_ + (sinks ? sinks->keys.size(1) : 0);
  std::vector<ops::Segment> segments = detail::packed_segments(std::vector(heads_, columns));
  if (sinks) {
    const at::Tensor own_keys = stored(CachePart::keys);
    rows.keys = rows.values = at::cat({sinks->keys.to(own_keys.scalar_type()), own_keys}, 1).flatten(0, 1);
    rows.positions = at::cat({sinks->positions, stored(CachePart::positions)}, 1).flatten();
    rows.consecutive = false;
  } else if (indices_.defined()) {
    rows.keys = rows.values = stored(CachePart::keys).flatten(0, 1);
    rows.positions = stored(CachePart::positions).flatten();
  } else {
    for (int64_t h = 0; h < heads_; ++h) segments[h].offset = rows.heads[first_head_ + h].offset + first_entry_;
  }
  rows.heads = segments;
  const at::Tensor own = token_major_queries();
  const auto gather = peak ? ops::peak_attention : ops::received_attention;
  const at::Tensor weights =
      gather(own, end_token_ - own.size(0), rows, detail::attention_options(model(), layer_index()));
  return weights.unflatten(1, {heads_, columns}).narrow(2, columns - entries_, entries_).transpose(0, 1);
}

void LayerView::for_attention_tiles(const std::function<void(int64_t, const at::Tensor&)>& visit) const {
  const at::Tensor all_queries = queries();
  const at::Tensor query_at = query_positions().unsqueeze(1);
  const std::optional<detail::SinkEntries> sinks = detail::sealed_sinks(*layer_, first_head_, heads_);
  const at::Tensor key_columns = (sinks ? at::cat({sinks->keys, keys()}, 1) : keys()).transpose(1, 2) * scale();
  const int64_t columns = key_columns.size(2);
  const at::Tensor key_at =
      (sinks ? at::cat({sinks->positions.to(at::kLong), positions()}, 1) : positions()).view({heads_, 1, 1, columns});
  const int64_t window = model().layers[layer_index()].sliding_window;
  const int64_t tile =
      std::max<int64_t>(16, tile_weights(layer_->device().type()) / (heads_ * shape().group_size() * entries_ + 1));
  for (int64_t first = 0; first < query_at.size(0); first += tile) {
    const at::Tensor some = all_queries.slice(2, first, first + tile);
    const at::Tensor at_now = query_at.slice(0, first, first + tile);
    const at::Tensor hidden = window > 0 ? (key_at > at_now) | (key_at <= at_now - window) : key_at > at_now;
    at::Tensor scores = at::bmm(some.flatten(1, 2), key_columns).unflatten(1, {some.size(1), some.size(2)});
    const at::Tensor weights = scores.masked_fill_(hidden, -INFINITY).softmax(-1).masked_fill_(hidden, 0);
    visit(first, weights.narrow(3, columns - entries_, entries_).contiguous());
  }
}

at::Tensor LayerView::hidden_states() const {
  return recent(layer_->activations().hidden_states, needs_.hidden_states, "hidden_states").to(at::kFloat);
}

at::Tensor LayerView::output_projection() const {
  const at::Tensor& weight = layer_->activations().output_projection;
  if (!needs_.output_projection || !weight.defined())
    fail("a press that reads the output projection must ask for it in needs()");
  return own_heads(weight.t().unflatten(0, {shape().kv_heads, shape().group_size(), shape().head_dim})).to(at::kFloat);
}

at::Tensor LayerView::own_heads(const at::Tensor& per_head) const {
  return upload(heads_ == per_head.size(0) ? per_head : per_head.narrow(0, first_head_, heads_), layer_->device());
}

at::Generator LayerView::generator(int64_t seed) const {
  uint64_t state = LayerAccess::parts(*layer_).seed;
  for (const int64_t part : {seed, layer_index(), end_token_, first_head_, first_entry_})
    state = detail::mix(state, part);
  return at::detail::createCPUGenerator(state);
}

LayerView LayerView::with_last_queries(int64_t count) const {
  LayerView fewer = *this;
  fewer.needs_.queries = std::min(count, needs_.queries);
  return fewer;
}

/// What the scorer gave for this view, as float32 on the layer's device.
at::Tensor LayerView::checked(const at::Tensor& result, const char* what) const {
  if (!result.defined() || result.sizes() != at::IntArrayRef{heads_, entries_}) {
    fail("{} must give {} of [{}, {}] in layer {}, but gave [{}]", scorer_->press_name(), what, heads_, entries_,
         layer_index(), fmt::join(result.defined() ? result.sizes() : at::IntArrayRef(), ", "));
  }
  return upload(result, layer_->device()).to(at::kFloat);
}

at::Tensor LayerAccess::updated_tally(LayerView view, const Scorer& scorer) {
  if (view.entries_ == 0) return at::empty({view.heads_, 0}, view.options());
  view.scorer_ = &scorer;
  view.needs_ = scorer.needs();
  view.needs_.queries = view.layer_->tokens();
  if (view.needs_.hidden_states > 0) view.needs_.hidden_states = view.layer_->tokens();
  return view.checked(scorer.update(view), "a tally");
}

at::Tensor LayerView::score(const Scorer& scorer) const {
  if (entries_ == 0) return at::empty({heads_, 0}, options());
  LayerView own = *this;
  own.scorer_ = &scorer;
  own.needs_ = scorer.needs();
  const size_t column =
      own.needs_.entrywise && !entering_ ? LayerAccess::tail(*layer_).find_column(LayerAccess::spec(scorer)) : 0;
  if (column != 0) return stored(column);

  const at::Tensor wide = own.checked(scorer.score(own), "scores");
  return own.needs_.same_for_all_heads && heads_ > 1 ? detail::mean_by_position(wide, positions(), next_position())
                                                     : wide;
}

Pins LayerView::pins(const Scorer& scorer) const {
  LayerView own = *this;
  own.needs_ = scorer.needs();
  return scorer.pins({entries_, own.query_count(), kept_});
}

at::Tensor LayerView::best(const at::Tensor& scores, Pins pins, int64_t count) const {
  // As in a Selection, nothing is spent on entries that have left a sliding window, or on their sinks.
  const int64_t first_visible = layer_->first_visible();
  const at::Tensor visible = first_visible > 0 ? scores.masked_fill(positions() < first_visible, -INFINITY) : scores;
  if (first_visible > 0 && first_entry_ == 0) pins.sinks = 0;

  const std::vector<ops::Segment> segments = detail::packed_segments(std::vector(heads_, entries_));
  const std::vector<ops::Quota> quotas(heads_, detail::make_quota(entries_, pins, count));
  const ops::Selected selected = ops::select({visible.contiguous().view({-1}), segments, quotas});
  if (selected.nan_found.item<int64_t>() != 0) throw InputError(detail::nan_message(*layer_, "the inner press"));
  return selected.keep.view({heads_, entries_});
}

LayerView LayerView::slice(int64_t begin, int64_t end, int64_t kept) const {
  if (begin < 0 || begin > end || end > entries_)
    fail("cannot take entries [{}, {}) of a view of {}", begin, end, entries_);
  if (indices_.defined()) return subset(at::arange(begin, end, indices_.options()).expand({heads_, -1}), kept);
  LayerView part = *this;
  part.first_entry_ += begin;
  part.entries_ = end - begin;
  part.kept_ = std::min(kept, part.entries_);
  const int64_t tokens = layer_->tokens();
  if (tokens == LayerAccess::exact_tail(*layer_).coverage().tokens && tokens == layer_->length(first_head_)) {
    part.first_token_ = next_position() - tokens + part.first_entry_;
    part.end_token_ = part.first_token_ + part.entries_;
  }
  return part;
}

LayerView LayerView::subset(const at::Tensor& indices, int64_t kept) const {
  if (indices.dim() != 2 || indices.size(0) != heads_) fail("a subset needs indices of [{}, count]", heads_);
  LayerView part = *this;
  part.indices_ = indices_.defined() ? indices_.gather(1, indices) : indices + first_entry_;
  part.entries_ = indices.size(1);
  part.kept_ = std::min(kept, part.entries_);
  return part;
}

}  // namespace kvpress
