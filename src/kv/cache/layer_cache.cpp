#include "cache/layer_cache.hpp"

#include "ops/gpu_ops.hpp"

namespace kvpress::detail {
namespace {

constexpr int64_t tiny_part_tokens = 64;

bool is_small_beside(int64_t tokens, int64_t later_tokens) {
  return tokens <= std::max(tiny_part_tokens, 2 * later_tokens);
}

/// Parts grow like the digits of a binary counter, so a token is copied only a few times. Token counts alone decide, so
/// the same spans always give the same parts.
bool should_join(const CachePart& earlier, const CachePart& later) {
  const Coverage& first = earlier.coverage();
  const Coverage& second = later.coverage();
  return earlier.format() == later.format() && earlier.columns() == later.columns() && first.end <= second.first &&
         first.tokens + second.tokens <= most_joined_tokens && is_small_beside(first.tokens, second.tokens);
}

int64_t bytes_of_rounded(std::span<const CachePart> parts, bool only_inherited) {
  int64_t total = 0;
  const at::Tensor* counted = nullptr;
  for (const CachePart& part : parts) {
    if (only_inherited && !part.is_inherited()) continue;
    total += part.bytes();
    if (part.calibration().get() != counted) total += calibration_bytes(part.heads(), part.format().dim);
    counted = part.calibration().get();
  }
  return total;
}

}  // namespace

LayerCache::LayerCache(int64_t heads, RowFormat format, at::Device device, ByteMeter& meter)
    : tail_(heads, format, device, meter), meter_(&meter) {}

void LayerCache::borrow(const LayerCache& source) {
  sealed_.clear();
  // A tail that was set aside is not sealed, and a fork would copy it.
  for (const auto& [rows, hold] : source.sealed_)
    sealed_.push_back({rows.identity() ? rows.fork(*meter_) : rows.lend(*meter_), hold});
  rounded_.clear();
  for (const CachePart& part : source.rounded_) rounded_.push_back(part.fork(*meter_));
  progress_ = source.progress_;
  tail_ = source.tail_.lend(*meter_);
  lowest_rope_position_ = source.lowest_rope_position_;
}

void LayerCache::set_tail_aside() {
  CachePart next(tail_.heads(), tail_.format(), tail_.device(), *meter_);
  sealed_.push_back({std::exchange(tail_, std::move(next)), Hold::fixed});
}

void LayerCache::set_tail_aside(std::span<const TokenRange> ranges) {
  for (const TokenRange range : ranges) sealed_.push_back({tail_.lend(*meter_, range), Hold::fixed});
  tail_ = CachePart(tail_.heads(), tail_.format(), tail_.device(), *meter_);
}

std::vector<CachePart*> LayerCache::parts() {
  std::vector<CachePart*> all;
  for (SealedPart& part : sealed_) all.push_back(&part.rows);
  for (CachePart& part : rounded_) all.push_back(&part);
  all.push_back(&tail_);
  return all;
}

std::vector<const CachePart*> LayerCache::parts() const {
  std::vector<const CachePart*> all;
  for (const SealedPart& part : sealed_) all.push_back(&part.rows);
  for (const CachePart& part : rounded_) all.push_back(&part);
  all.push_back(&tail_);
  return all;
}

void LayerCache::add_sealed_rows(std::vector<ops::CachedHeads>& rows) const {
  for (const SealedPart& part : sealed_) {
    if (part.rows.entries() > 0) rows.push_back(part.rows.rows());
  }
  for (const CachePart& part : rounded_) rows.push_back(part.rows());
}

const ops::PartList& LayerCache::sealed_list() {
  const auto identity = [&](size_t i) -> const std::shared_ptr<const void>& {
    return (i < sealed_.size() ? sealed_[i].rows : rounded_[i - sealed_.size()]).identity();
  };
  const size_t count = sealed_.size() + rounded_.size();
  bool holds = count == listed_.size();
  for (size_t i = 0; holds && i < count; ++i) holds = identity(i) != nullptr && identity(i) == listed_[i];
  if (holds) return sealed_list_;

  std::vector<ops::CachedHeads> rows;
  add_sealed_rows(rows);
  sealed_list_ = ops::gpu_ops_for(tail_.device())->list_parts(rows);
  listed_.resize(count);
  for (size_t i = 0; i < count; ++i) listed_[i] = identity(i);
  return sealed_list_;
}

std::vector<std::shared_ptr<const at::Tensor>> LayerCache::calibrations() const {
  std::vector<std::shared_ptr<const at::Tensor>> each;
  for (const CachePart& part : rounded_) {
    if (each.empty() || each.back() != part.calibration()) each.push_back(part.calibration());
  }
  return each;
}

int64_t LayerCache::entries() const {
  int64_t total = tail_.entries();
  for (const SealedPart& part : sealed_) total += part.rows.entries();
  for (const CachePart& part : rounded_) total += part.entries();
  return total;
}

int64_t LayerCache::bytes() const {
  int64_t total = tail_.bytes();
  for (const SealedPart& part : sealed_) total += part.rows.bytes();
  return total + bytes_of_rounded(rounded_, /*only_inherited=*/false);
}

int64_t LayerCache::inherited_bytes() const {
  int64_t total = 0;
  for (const SealedPart& part : sealed_) total += part.rows.is_inherited() ? part.rows.bytes() : 0;
  return total + bytes_of_rounded(rounded_, /*only_inherited=*/true);
}

void LayerCache::add_shared_blocks(std::vector<SharedBlock>& blocks) const {
  for (const SealedPart& part : sealed_) blocks.push_back({part.rows.identity(), part.rows.bytes()});
  for (const CachePart& part : rounded_) blocks.push_back({part.identity(), part.bytes()});
  for (const auto& calibration : calibrations())
    blocks.push_back({calibration, static_cast<int64_t>(calibration->nbytes())});
}

int64_t LayerCache::exact_bytes(Hold hold) const {
  int64_t bytes = 0;
  for (const SealedPart& part : sealed_) bytes += part.hold == hold ? part.rows.entries() * part.rows.row_bytes() : 0;
  return bytes;
}

int64_t LayerCache::largest_part_bytes() const {
  int64_t largest = tail_.bytes();
  for (const SealedPart& part : sealed_) largest = std::max(largest, part.rows.bytes());
  int64_t frozen = 0;
  for (const CachePart& part : rounded_) {
    largest = std::max(largest, part.bytes());
    if (tail_covers(part)) frozen += part.entries();
  }
  if (frozen == 0) return largest;
  // The thawed tail, and the copy that an eviction makes of it.
  return std::max(largest, 2 * CachePart::most_rows(frozen, tail_.heads()) * tail_.row_bytes() + 2 * tail_.bytes());
}

int64_t LayerCache::joinable_bytes(int64_t tokens) const {
  if (tokens == 0) return 0;
  tokens += tail_.coverage().tokens;
  int64_t total = 0;
  for (auto part = sealed_.rbegin(); part != sealed_.rend(); ++part) {
    const int64_t own = part->rows.coverage().tokens;
    // The last span is joined with earlier ones only as the next begins.
    const bool may_start_joining = part == sealed_.rbegin() && sealed_.size() > 1;
    if (own >= most_joined_tokens || !(may_start_joining || is_small_beside(own, tokens))) continue;
    total += part->rows.bytes();
    tokens += own;
  }
  return total;
}

int64_t LayerCache::unfixed_tokens() const {
  int64_t total = tail_.coverage().tokens;
  for (const auto& [rows, hold] : sealed_) total += hold == Hold::fixed ? 0 : rows.coverage().tokens;
  return total;
}

void LayerCache::seal(Hold hold) {
  const bool has_tokens = tail_.coverage().tokens > 0;
  CachePart next(tail_.heads(), tail_.format(), tail_.device(), *meter_);
  std::optional<SealedPart> back;
  if (has_tokens && !sealed_.empty() && sealed_.back().rows.coverage().first >= tail_.coverage().end) {
    back = std::move(sealed_.back());
    sealed_.pop_back();
  }
  if (has_tokens) {
    tail_.seal();
    sealed_.push_back({std::move(tail_), hold});
  }
  tail_ = std::move(next);
  join_small_neighbours();
  if (back) sealed_.push_back(std::move(*back));
}

void LayerCache::seal_back(int64_t position) {
  tail_.expect_more(false);
  CachePart front = tail_.split_front(position);
  tail_.seal();
  sealed_.push_back({std::exchange(tail_, std::move(front)), Hold::open});
}

void LayerCache::add_sealed(CachePart part, Hold hold) {
  part.seal();
  sealed_.push_back({std::move(part), hold});
}

void LayerCache::raise_holds(Hold hold) {
  for (SealedPart& part : sealed_) part.hold = std::max(part.hold, hold);
}

void LayerCache::join_small_neighbours() {
  while (sealed_.size() > 1) {
    const SealedPart& last = sealed_.back();
    const auto earlier = std::find_if(sealed_.rbegin() + 1, sealed_.rend(),
                                      [&](const SealedPart& part) { return part.hold == last.hold; });
    if (earlier == sealed_.rend() || !should_join(earlier->rows, last.rows)) return;
    if (!meter_->affords(earlier->rows.bytes() + last.rows.bytes())) return;
    const std::array<const CachePart*, 2> both{&earlier->rows, &last.rows};
    CachePart joined = CachePart::join(both, last.rows.format(), 0);
    joined.seal();
    sealed_.back().rows = std::move(joined);
    sealed_.erase(std::prev(earlier.base()));
  }
}

void LayerCache::reopen(Hold firmest, int64_t room) {
  const auto reopens = [&](const SealedPart& part) { return part.hold <= firmest; };
  if (std::ranges::none_of(sealed_, reopens)) return;
  std::vector<const CachePart*> all;
  for (const SealedPart& part : sealed_) {
    if (reopens(part)) all.push_back(&part.rows);
  }
  all.push_back(&tail_);
  tail_ = CachePart::join(all, tail_.format(), room);
  std::erase_if(sealed_, reopens);
}

void LayerCache::drop_sealed_before(int64_t position) {
  std::erase_if(sealed_, [&](const SealedPart& part) { return part.rows.coverage().end <= position; });
  for (SealedPart& part : sealed_) {
    if (part.rows.coverage().first < position) part.rows.drop_before(position);
  }
  for (CachePart& part : rounded_) {
    if (part.coverage().first < position) part.drop_before(position);
  }
  drop_empty_rounded();
}

void LayerCache::drop_empty_rounded() {
  if (!rounded_.empty() && rounded_.back().entries() == 0) progress_.horizon = 0;
  std::erase_if(rounded_, [](const CachePart& part) { return part.entries() == 0; });
}

}  // namespace kvpress::detail
