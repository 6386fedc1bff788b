#include "cache/cache_part.hpp"

#include <ATen/ATen.h>

#include <kvpress/core/upload.hpp>
#include <kvpress/ops/rows.hpp>

#include "cache/rounding.hpp"
#include "ops/backend.hpp"
#include "ops/calibration.hpp"
#include "ops/row_copies.hpp"

namespace kvpress::detail {
namespace {

/// For ops that take a list, which are one launch on a GPU however many heads there are.
std::vector<at::Tensor> rows_by_head(const at::Tensor& plane, std::span<const ops::Segment> segments) {
  std::vector<at::Tensor> parts;
  for (const ops::Segment& segment : segments) parts.push_back(plane.narrow(0, segment.offset, segment.length));
  return parts;
}

}  // namespace

std::vector<ops::Segment> packed_segments(std::span<const int64_t> lengths) {
  std::vector<ops::Segment> heads;
  for (const int64_t length : lengths) heads.push_back({heads.empty() ? 0 : heads.back().end(), length});
  return heads;
}

CachePart::CachePart(int64_t heads, RowFormat format, at::Device device, ByteMeter& meter)
    : format_(format),
      planes_{ops::empty_rows(0, format, device), ops::empty_rows(0, format, device),
              at::empty({0}, at::TensorOptions(device).dtype(at::kInt))},
      segments_(heads),
      limits_(heads),
      meter_(&meter) {}

CachePart::CachePart(RowFormat format, std::vector<at::Tensor> packed, std::vector<std::string> columns,
                     std::span<const int64_t> lengths, Coverage coverage, ByteMeter& meter)
    : format_(format), planes_(std::move(packed)), columns_(std::move(columns)), coverage_(coverage), meter_(&meter) {
  lay_out(lengths, 0);
}

CachePart CachePart::lend(ByteMeter& meter) const {
  CachePart copy(*this);
  copy.meter_ = &meter;
  return copy;
}

CachePart CachePart::lend(ByteMeter& meter, TokenRange range) {
  CachePart some = lend(meter);
  some.segments_ = segments_in(range);
  some.coverage_ = {.first = range.first, .end = range.end, .tokens = range.size(), .consecutive = false};
  return some;
}

std::vector<ops::Segment> CachePart::segments_in(TokenRange range) {
  settle();
  const std::vector<int64_t> firsts = entries_before(range.first);
  const std::vector<int64_t> ends = entries_before(range.end);
  std::vector<ops::Segment> each;
  for (int64_t h = 0; h < heads(); ++h) each.push_back({segments_[h].offset + firsts[h], ends[h] - firsts[h]});
  return each;
}

CachePart CachePart::fork(ByteMeter& meter) const {
  CachePart copy = lend(meter);
  copy.inherited_ = identity_ != nullptr;
  if (copy.inherited_ || limits_.back() == 0) return copy;
  copy.host_positions_.reset();
  for (at::Tensor& plane : copy.planes_) plane = plane.clone();
  return copy;
}

CachePart CachePart::join(std::span<const CachePart* const> parts, RowFormat format, int64_t room) {
  CachePart all(parts[0]->heads(), format, parts[0]->device(), *parts[0]->meter_);
  all.expects_more_ = room > 0 && parts.back()->expects_more_;
  std::vector<int64_t> lengths(all.heads());
  for (const CachePart* const part : parts) {
    for (const std::string& name : part->columns_) all.column(name);
    for (int64_t head = 0; head < all.heads(); ++head) lengths[head] += part->segments()[head].length;
    all.coverage_ = followed_by(all.coverage_, part->coverage_);
  }
  all.lay_out(lengths, room + all.slack_for(std::reduce(lengths.begin(), lengths.end()) + all.heads() * room));
  all.meter_->admit(all.limits_.back() * all.row_bytes());
  all.planes_ = ops::empty_planes(all.planes_, all.limits_.back());
  for (size_t index = first_column; index < all.planes_.size(); ++index) all.planes_[index].zero_();

  std::vector<ops::Segment> places = all.segments_;
  for (ops::Segment& place : places) place.length = 0;
  for (const CachePart* const part : parts) {
    if (part->entries() == 0) continue;
    for (int64_t head = 0; head < all.heads(); ++head)
      places[head] = {places[head].end(), part->segments_[head].length};
    for (size_t index = 0; index < part->planes_.size(); ++index) {
      std::vector<at::Tensor> rows = rows_by_head(part->planes_[index], part->segments_);
      if (index < positions && part->format_ != format) {
        for (at::Tensor& own : rows) own = ops::encode_rows(ops::decode_rows(own, part->format_), format);
      }
      const size_t target = index < first_column ? index : all.find_column(part->columns_[index - first_column]);
      at::_foreach_copy_(rows_by_head(all.planes_[target], places), rows);
    }
  }
  return all;
}

void CachePart::seal() {
  expects_more_ = false;
  // Near a limit, keeping the slack is better than failing for the sake of it.
  if (limits_.back() > entries() && meter_->affords(entries() * row_bytes())) reallocate(0);
  host_positions_.reset();
  renew_identity();
}

std::span<const ops::Segment> CachePart::segments() const {
  // Only a step in progress leaves anything pending, and it has the cache to itself.
  if (pending_.nan_found.defined()) const_cast<CachePart*>(this)->settle();
  return segments_;
}

std::vector<int64_t> CachePart::lengths() const {
  std::vector<int64_t> each;
  for (const ops::Segment& segment : segments()) each.push_back(segment.length);
  return each;
}

int64_t CachePart::entries() const { return ops::total_length(segments()); }

ops::CachedHeads CachePart::rows() const {
  const std::span<const ops::Segment> heads_now = segments();
  const size_t bias = find_column(logit_bias_column);
  return {.keys = planes_[keys],
          .values = planes_[values],
          .positions = planes_[positions],
          .heads = heads_now,
          .format = format_,
          .consecutive = coverage_.consecutive,
          .bias = bias != 0 ? planes_[bias] : at::Tensor(),
          .calibration = calibration_ ? *calibration_ : at::Tensor(),
          .value_format = calibration_ ? std::optional(value_format_) : std::nullopt};
}

void CachePart::set_calibration(std::shared_ptr<const at::Tensor> calibration, RowFormat value_format) {
  calibration_ = std::move(calibration);
  value_format_ = value_format;
}

at::Tensor CachePart::decode(size_t index, const at::Tensor& stored, std::span<const int64_t> lengths) const {
  if (stored.size(0) == 0) return at::empty({0, format_.dim}, stored.options().dtype(at::kFloat));
  at::Tensor vectors = ops::decode_rows(stored, index == keys ? format_ : value_format_);
  if (!calibration_) return vectors;
  const auto to_plain = index == keys ? ops::to_plain_keys : ops::to_plain_values;
  return to_plain(vectors.unsqueeze(1), ops::calibration_by_entry(*calibration_, lengths)).squeeze(1);
}

at::Tensor CachePart::encode(size_t index, const at::Tensor& vectors, std::span<const int64_t> lengths) const {
  const RowFormat format = index == keys ? format_ : value_format_;
  if (vectors.size(0) == 0) return ops::empty_rows(0, format, device());
  if (!calibration_) return ops::encode_rows(vectors, format);
  const std::vector<ops::Segment> packed_heads = packed_segments(lengths);
  at::Tensor rows = ops::empty_rows(vectors.size(0), format, device());
  ops::encode_heads({vectors.contiguous(), packed_heads, *calibration_, index == keys, format}, rows, packed_heads);
  return rows;
}

const at::Tensor& CachePart::host_positions() {
  if (!identity_ || !host_positions_.defined()) host_positions_ = planes_[positions].cpu();
  return host_positions_;
}

at::Tensor CachePart::head_rows(size_t index, int64_t head) const {
  const ops::Segment segment = segments()[head];
  return planes_[index].narrow(0, segment.offset, segment.length);
}

at::Tensor CachePart::packed(size_t index) const {
  const std::span<const ops::Segment> heads_now = segments();
  return at::cat(rows_by_head(planes_[index], heads_now));
}

size_t CachePart::find_column(std::string_view name) const {
  const auto found = std::ranges::find(columns_, name);
  return found == columns_.end() ? 0 : first_column + (found - columns_.begin());
}

size_t CachePart::column(std::string_view name) {
  if (const size_t index = find_column(name)) return index;
  meter_->admit(static_cast<int64_t>(planes_[positions].nbytes()));
  planes_.push_back(at::zeros_like(planes_[positions], at::kFloat));
  columns_.emplace_back(name);
  return planes_.size() - 1;
}

void CachePart::make_writable(size_t index) {
  if (!identity_) return;
  meter_->admit(static_cast<int64_t>(planes_[index].nbytes()));
  planes_[index] = planes_[index].clone();
  renew_identity();
}

void CachePart::write_packed(size_t index, const at::Tensor& entries) {
  const std::vector<int64_t> each = lengths();
  make_writable(index);
  at::_foreach_copy_(rows_by_head(planes_[index], segments_), upload(entries, device()).split_with_sizes(each));
}

void CachePart::write_tail(size_t index, const at::Tensor& tail) {
  const int64_t count = tail.size(1);
  const at::Tensor rows = at::empty({heads() * count}, at::kLong);
  auto* row = rows.data_ptr<int64_t>();
  for (const ops::Segment& segment : segments()) {
    std::iota(row, row + count, segment.end() - count);
    row += count;
  }
  planes_[index].index_copy_(0, upload(rows, device()), tail.reshape({-1}));
}

void CachePart::replace(std::vector<at::Tensor> packed, std::vector<std::string> columns,
                        std::span<const int64_t> lengths) {
  const at::Tensor on_host = packed[positions];
  meter_->admit(on_host.size(0) * bytes_per_entry(format_, value_format_, std::ssize(columns)));
  packed[positions] = upload(on_host, device());
  adopt(std::move(packed));
  host_positions_ = on_host;
  columns_ = std::move(columns);
  lay_out(lengths, 0);
  coverage_ = with_gaps(coverage_, on_host, lengths);
}

void CachePart::cover_until(int64_t end) {
  coverage_.end = end;
  coverage_.tokens = end - coverage_.first;
  coverage_.consecutive = false;
}

int64_t CachePart::row_bytes() const { return bytes_per_entry(format_, value_format_, std::ssize(columns_)); }

int64_t CachePart::bytes() const { return planes_[positions].size(0) * row_bytes(); }

/// Growing by a sixteenth costs 16 row copies for each row appended, and wastes little.
int64_t CachePart::slack_for(int64_t total_entries) const {
  return expects_more_ ? std::max(least_slack, total_entries / heads() / 16) : 0;
}

void CachePart::adopt(std::vector<at::Tensor> planes) {
  planes_ = std::move(planes);
  host_positions_.reset();
  if (identity_) renew_identity();
}

void CachePart::renew_identity() {
  identity_ = std::make_shared<char>();
  inherited_ = false;
}

void CachePart::lay_out(std::span<const int64_t> head_lengths, int64_t slack) {
  segments_.clear();
  limits_.clear();
  for (const int64_t length : head_lengths) {
    segments_.push_back({limits_.empty() ? 0 : limits_.back(), length});
    limits_.push_back(segments_.back().end() + slack);
  }
}

void CachePart::reallocate(int64_t extra_room) {
  const int64_t kept = entries();
  const int64_t room = extra_room + slack_for(kept + heads() * extra_room);
  meter_->admit((kept + heads() * room) * row_bytes());
  std::vector<at::Tensor> planes = ops::empty_planes(planes_, kept + heads() * room);
  const std::vector<ops::Segment> old = segments_;
  lay_out(lengths(), room);
  std::vector<ops::RowCopy> copies;
  for (size_t p = 0; kept > 0 && p < planes.size(); ++p) {
    for (size_t h = 0; h < old.size(); ++h) copies.push_back({&planes_[p], old[h], &planes[p], segments_[h].offset});
  }
  ops::copy_rows(copies);
  adopt(std::move(planes));
}

void CachePart::release_excess() {
  const int64_t kept = entries();
  if (limits_.back() <= most_rows(kept, heads())) return;
  // While another sequence holds the planes, a smaller copy would add to the memory in use.
  if (identity_ && planes_[values].use_count() > 1) return;
  if (meter_->affords((kept + heads() * slack_for(kept)) * row_bytes())) reallocate(0);
}

void CachePart::reserve(int64_t tokens) {
  for (int64_t h = 0; h < heads(); ++h) {
    if (segments()[h].end() + tokens > limits_[h]) reallocate(tokens);
  }
}

void CachePart::append(const at::Tensor& new_keys, const at::Tensor& new_values, int64_t first_position) {
  const int64_t tokens = new_keys.size(0);
  reserve(tokens);
  ops::append(rows(), new_keys, new_values, first_position);
  note_appended(tokens, first_position);
  if (columns_.empty()) return;
  const at::Tensor zeros = at::zeros({heads(), tokens}, planes_[first_column].options());
  for (size_t index = first_column; index < planes_.size(); ++index) write_tail(index, zeros);
}

void CachePart::note_appended(int64_t tokens, int64_t first_position) {
  for (ops::Segment& segment : segments_) segment.length += tokens;
  coverage_ = followed_by(
      coverage_, {.first = first_position, .end = first_position + tokens, .tokens = tokens, .unbroken_tail = tokens});
}

}  // namespace kvpress::detail
