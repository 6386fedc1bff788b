#include <ATen/ATen.h>

#include "cache/cache_part.hpp"
#include "ops/backend.hpp"
#include "ops/row_copies.hpp"

// How entries leave a part.
namespace kvpress::detail {

void CachePart::note_gaps(int64_t unbroken_tail) {
  coverage_.consecutive = false;
  coverage_.unbroken_tail = std::min(coverage_.unbroken_tail, unbroken_tail);
}

void CachePart::keep(const ops::TopK& top, std::string nan_message) {
  const int64_t kept = ops::total_kept(top);
  const int64_t slack = slack_for(kept);
  meter_->admit((kept + heads() * slack) * row_bytes());
  ops::Compacted result = ops::select_and_compact(planes_, top, slack);
  adopt(std::move(result.planes));
  note_gaps(0);
  pending_ = {result.counts, result.nan_found, std::move(nan_message), slack};
}

void CachePart::keep(const at::Tensor& mask) {
  const auto kept = mask.sum().item<int64_t>();
  if (kept == entries()) return;
  const int64_t slack = slack_for(kept);
  meter_->admit((kept + heads() * slack) * row_bytes());
  ops::Compacted result = ops::compact(planes_, segments(), mask, slack);
  adopt(std::move(result.planes));
  note_gaps(0);
  const at::Tensor counts = result.counts.cpu();
  lay_out({counts.const_data_ptr<int64_t>(), segments_.size()}, slack);
}

void CachePart::evict_tail(int64_t tail, const ops::MaskedKeys& masked, std::string nan_message) {
  const std::span<const ops::Segment> heads_now = segments();
  ops::evict_tail(planes_, heads_now, tail, masked);
  note_evicted(tail - masked.indices.size(1), masked.counts, masked.nan_found, std::move(nan_message));
}

void CachePart::note_evicted(int64_t unbroken_tail, const at::Tensor& counts, const at::Tensor& nan_found,
                             std::string nan_message) {
  note_gaps(unbroken_tail);
  pending_ = {counts, nan_found, std::move(nan_message)};
}

void CachePart::cut_out(int64_t count, int64_t newest) {
  std::vector<int64_t> left = lengths();
  for (int64_t& length : left) length -= count;
  const int64_t kept = entries() - heads() * count;
  meter_->admit(kept * row_bytes());
  std::vector<at::Tensor> planes = ops::empty_planes(planes_, kept);
  const std::vector<ops::Segment> old = segments_;
  lay_out(left, 0);
  std::vector<ops::RowCopy> copies;
  for (size_t p = 0; p < planes.size(); ++p) {
    for (size_t h = 0; h < old.size(); ++h) {
      copies.push_back({&planes_[p], {old[h].offset, left[h] - newest}, &planes[p], segments_[h].offset});
      copies.push_back({&planes_[p], {old[h].end() - newest, newest}, &planes[p], segments_[h].end() - newest});
    }
  }
  ops::copy_rows(copies);
  adopt(std::move(planes));
  coverage_.unbroken_tail = newest;
  coverage_.consecutive = kept == heads() * newest;
}

void CachePart::shorten_fronts(const std::function<int64_t(const ops::Segment&)>& count) {
  settle();
  for (ops::Segment& head : segments_) {
    const int64_t dropped = std::clamp<int64_t>(count(head), 0, head.length);
    head = {head.offset + dropped, head.length - dropped};
    coverage_.unbroken_tail = std::min(coverage_.unbroken_tail, head.length);
  }
  release_excess();
}

void CachePart::keep_newest(int64_t count) {
  shorten_fronts([&](const ops::Segment& head) { return head.length - count; });
}

std::vector<int64_t> CachePart::entries_before(int64_t position) {
  const at::Tensor on_host = coverage_.consecutive ? at::Tensor() : host_positions();
  std::vector<int64_t> counts;
  for (const ops::Segment& head : segments_) {
    if (coverage_.consecutive) {
      counts.push_back(std::clamp<int64_t>(head.length - (coverage_.end - position), 0, head.length));
    } else {
      const std::span own(on_host.const_data_ptr<int32_t>() + head.offset, head.length);
      counts.push_back(std::ranges::lower_bound(own, position) - own.begin());
    }
  }
  return counts;
}

void CachePart::drop_before(int64_t position) {
  settle();
  if (coverage_.consecutive) return keep_newest(coverage_.end - position);
  const std::vector<int64_t> counts = entries_before(position);
  auto next = counts.begin();
  shorten_fronts([&](const ops::Segment& /*head*/) { return *next++; });
}

CachePart CachePart::split_front(int64_t position) {
  settle();
  CachePart front(*this);
  const std::vector<int64_t> counts = entries_before(position);
  for (size_t h = 0; h < counts.size(); ++h) front.segments_[h].length = counts[h];
  front.coverage_ = {.first = coverage_.first,
                     .end = position,
                     .tokens = position - coverage_.first,
                     .unbroken_tail = coverage_.consecutive ? std::ranges::min(counts) : 0,
                     .consecutive = coverage_.consecutive};
  front.expects_more_ = false;
  front.reallocate(0);
  drop_before(position);
  coverage_.first = position;
  coverage_.tokens -= front.coverage_.tokens;
  return front;
}

std::vector<at::Tensor> CachePart::pending() const {
  if (!pending_.nan_found.defined()) return {};
  return {pending_.nan_found, pending_.counts};
}

void CachePart::settle(std::span<const int64_t> outcome) {
  const Pending edit = std::exchange(pending_, {});
  const auto counts = outcome.subspan(1, segments_.size());
  if (edit.slack) {
    lay_out(counts, *edit.slack);
  } else {
    for (size_t h = 0; h < counts.size(); ++h) segments_[h].length -= counts[h];
    release_excess();
  }
  if (outcome[0] != 0) throw InputError(edit.nan_message);
}

void CachePart::settle() {
  if (!pending_.nan_found.defined()) return;
  const at::Tensor outcome = at::cat(pending()).cpu();
  settle({outcome.const_data_ptr<int64_t>(), static_cast<size_t>(outcome.numel())});
}

}  // namespace kvpress::detail
