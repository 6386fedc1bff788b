#include <ATen/ATen.h>

#include <kvpress/cache/layer_cache.hpp>
#include <kvpress/core/upload.hpp>
#include <kvpress/ops/rows.hpp>

#include "core/fail.hpp"
#include "ops/backend.hpp"

namespace kvpress::detail {
namespace {

/// Growing by a sixteenth costs 16 row copies for each row appended, and wastes little.
int64_t slack_for(int64_t entries, int64_t heads) { return std::max<int64_t>(32, entries / heads / 16); }

std::vector<int64_t> lengths_of(std::span<const ops::Segment> segments) {
  std::vector<int64_t> lengths;
  for (const ops::Segment& segment : segments) lengths.push_back(segment.length);
  return lengths;
}

int64_t bytes_of(const std::vector<at::Tensor>& planes) {
  int64_t bytes = 0;
  for (const at::Tensor& plane : planes) bytes += static_cast<int64_t>(plane.nbytes());
  return bytes;
}

/// For ops that take a list, which are one launch on a GPU however many heads there are.
std::vector<at::Tensor> rows_by_head(const at::Tensor& plane, std::span<const ops::Segment> segments) {
  std::vector<at::Tensor> parts;
  for (const ops::Segment& segment : segments) parts.push_back(plane.narrow(0, segment.offset, segment.length));
  return parts;
}

}  // namespace

LayerCache::LayerCache(int64_t heads, RowFormat format, at::Device device)
    : format_(format),
      planes_{ops::empty_rows(0, format, device), ops::empty_rows(0, format, device),
              at::empty({0}, at::TensorOptions(device).dtype(at::kInt))},
      segments_(heads),
      limits_(heads) {}

LayerCache::LayerCache(RowFormat format, std::vector<at::Tensor> packed, std::vector<std::string> columns,
                       std::span<const int64_t> lengths, int64_t unbroken_tail)
    : format_(format),
      planes_(std::move(packed)),
      columns_(std::move(columns)),
      consecutive_(false),
      unbroken_tail_(unbroken_tail) {
  lay_out(lengths, 0);
  reallocate(0);
  peak_bytes_ = 0;
}

LayerCache LayerCache::clone() const {
  LayerCache copy(*this);
  for (at::Tensor& plane : copy.planes_) plane = plane.clone();
  return copy;
}

std::span<const ops::Segment> LayerCache::segments() const {
  // Only a step in progress leaves anything pending, and it has the cache to itself.
  if (pending_.nan_found.defined()) const_cast<LayerCache*>(this)->settle();
  return segments_;
}

int64_t LayerCache::entries() const { return ops::total_length(segments()); }

at::Tensor LayerCache::packed(size_t index) const {
  const std::span<const ops::Segment> heads_now = segments();
  return at::cat(rows_by_head(planes_[index], heads_now));
}

size_t LayerCache::find_column(std::string_view name) const {
  const auto found = std::ranges::find(columns_, name);
  return found == columns_.end() ? 0 : first_column + (found - columns_.begin());
}

size_t LayerCache::column(std::string_view name) {
  if (const size_t index = find_column(name)) return index;
  planes_.push_back(at::zeros_like(planes_[positions], at::kFloat));
  columns_.emplace_back(name);
  return planes_.size() - 1;
}

void LayerCache::write_packed(size_t index, const at::Tensor& entries) {
  const std::vector<int64_t> lengths = lengths_of(segments());
  at::_foreach_copy_(rows_by_head(planes_[index], segments_), upload(entries, device()).split_with_sizes(lengths));
}

void LayerCache::write_tail(size_t index, const at::Tensor& tail) {
  const int64_t count = tail.size(1);
  const at::Tensor rows = at::empty({heads() * count}, at::kLong);
  auto* row = rows.data_ptr<int64_t>();
  for (const ops::Segment& segment : segments()) {
    std::iota(row, row + count, segment.end() - count);
    row += count;
  }
  planes_[index].index_copy_(0, upload(rows, device()), tail.reshape({-1}));
}

int64_t LayerCache::bytes() const { return bytes_of(planes_); }

int64_t LayerCache::take_peak_bytes() { return std::max(std::exchange(peak_bytes_, 0), bytes()); }

void LayerCache::adopt(std::vector<at::Tensor> planes) {
  peak_bytes_ = std::max(peak_bytes_, bytes() + bytes_of(planes));
  planes_ = std::move(planes);
}

void LayerCache::lay_out(std::span<const int64_t> lengths, int64_t slack) {
  segments_.clear();
  limits_.clear();
  for (const int64_t length : lengths) {
    segments_.push_back({limits_.empty() ? 0 : limits_.back(), length});
    limits_.push_back(segments_.back().end() + slack);
  }
}

void LayerCache::reallocate(int64_t extra_room) {
  const int64_t wanted = entries() + heads() * extra_room;
  const int64_t slack = slack_for(wanted, heads());
  std::vector<at::Tensor> planes = ops::empty_planes(planes_, wanted + heads() * slack);
  const std::vector<ops::Segment> old = segments_;
  lay_out(lengths_of(old), extra_room + slack);
  for (size_t p = 0; p < planes.size(); ++p)
    at::_foreach_copy_(rows_by_head(planes[p], segments_), rows_by_head(planes_[p], old));
  adopt(std::move(planes));
}

void LayerCache::release_excess() {
  if (limits_.back() > entries() + entries() / 14 + 48 * heads()) reallocate(0);
}

void LayerCache::append(const at::Tensor& new_keys, const at::Tensor& new_values, int64_t first_position) {
  const int64_t tokens = new_keys.size(0);
  for (int64_t h = 0; h < heads(); ++h) {
    if (segments()[h].end() + tokens > limits_[h]) reallocate(tokens);
  }
  ops::append(rows(), new_keys, new_values, first_position);
  for (ops::Segment& segment : segments_) segment.length += tokens;
  unbroken_tail_ += tokens;
  if (columns_.empty()) return;
  const at::Tensor zeros = at::zeros({heads(), tokens}, planes_[first_column].options());
  for (size_t index = first_column; index < planes_.size(); ++index) write_tail(index, zeros);
}

void LayerCache::keep(const ops::TopK& top, std::string nan_message) {
  const int64_t slack = slack_for(ops::total_kept(top), heads());
  ops::Compacted result = ops::select_and_compact(planes_, top, slack);
  adopt(std::move(result.planes));
  consecutive_ = false;
  unbroken_tail_ = 0;
  pending_ = {result.counts, result.nan_found, std::move(nan_message), slack};
}

void LayerCache::keep(const at::Tensor& mask) {
  const auto kept = mask.sum().item<int64_t>();
  if (kept == entries()) return;
  const int64_t slack = slack_for(kept, heads());
  ops::Compacted result = ops::compact(planes_, segments(), mask, slack);
  adopt(std::move(result.planes));
  consecutive_ = false;
  unbroken_tail_ = 0;
  const at::Tensor counts = result.counts.cpu();
  lay_out({counts.const_data_ptr<int64_t>(), segments_.size()}, slack);
}

void LayerCache::evict_tail(int64_t tail, const ops::MaskedKeys& masked, std::string nan_message) {
  const std::span<const ops::Segment> heads_now = segments();
  ops::evict_tail(planes_, heads_now, tail, masked);
  consecutive_ = false;
  unbroken_tail_ = std::min(unbroken_tail_, tail - masked.indices.size(1));
  pending_ = {masked.counts, masked.nan_found, std::move(nan_message)};
}

void LayerCache::shorten_fronts(const std::function<int64_t(const ops::Segment&)>& count) {
  settle();
  for (ops::Segment& head : segments_) {
    const int64_t dropped = std::clamp<int64_t>(count(head), 0, head.length);
    head = {head.offset + dropped, head.length - dropped};
    unbroken_tail_ = std::min(unbroken_tail_, head.length);
  }
  release_excess();
}

void LayerCache::keep_newest(int64_t count) {
  shorten_fronts([&](const ops::Segment& head) { return head.length - count; });
}

void LayerCache::drop_oldest(int64_t count) {
  shorten_fronts([&](const ops::Segment&) { return count; });
}

void LayerCache::drop_before(int64_t position) {
  settle();
  const at::Tensor on_host = planes_[positions].cpu();
  shorten_fronts([&](const ops::Segment& head) {
    const std::span own(on_host.const_data_ptr<int32_t>() + head.offset, head.length);
    return std::ranges::lower_bound(own, position) - own.begin();
  });
}

void LayerCache::drop_newest(int64_t count) {
  settle();
  for (ops::Segment& segment : segments_) segment.length -= count;
  unbroken_tail_ = std::max<int64_t>(0, unbroken_tail_ - count);
  release_excess();
}

std::vector<at::Tensor> LayerCache::pending() const {
  if (!pending_.nan_found.defined()) return {};
  return {pending_.nan_found, pending_.counts};
}

void LayerCache::settle(std::span<const int64_t> outcome) {
  const Pending edit = std::exchange(pending_, {});
  const auto counts = outcome.subspan(1, segments_.size());
  if (edit.slack >= 0) {
    lay_out(counts, edit.slack);
  } else {
    for (size_t h = 0; h < counts.size(); ++h) segments_[h].length -= counts[h];
    release_excess();
  }
  if (outcome[0] != 0) throw InputError(edit.nan_message);
}

void LayerCache::settle() {
  if (!pending_.nan_found.defined()) return;
  const at::Tensor outcome = at::cat(pending()).cpu();
  settle({outcome.const_data_ptr<int64_t>(), static_cast<size_t>(outcome.numel())});
}

}  // namespace kvpress::detail
