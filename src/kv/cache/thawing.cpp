#include <ATen/ATen.h>

#include <kvpress/core/upload.hpp>

#include "cache/entries.hpp"
#include "cache/layer_cache.hpp"

// How presses get to see and edit rounded entries, without these being rounded again.
namespace kvpress::detail {
namespace {

/// Gives `kept`, which are copies from the rounded `part`, the rows that differ in `edited` from what thaw() gave.
/// The calibration is the same, so a channel that has hardly changed keeps its code.
void take_rewritten_rows(Entries& kept, const CachePart& part, const Entries& thawed, const Entries& edited) {
  const std::vector<int64_t> lengths = kept.lengths(part.heads());
  const auto take = [&](size_t plane, at::Tensor Entries::* rows) {
    const at::Tensor differs = (edited.*rows != thawed.*rows).any(1, /*keepdim=*/true);
    kept.*rows = at::where(differs, part.encode(plane, edited.*rows, lengths), kept.*rows);
  };
  take(CachePart::keys, &Entries::keys);
  take(CachePart::values, &Entries::values);
}

bool have_same_columns(const Entries& before, const Entries& after) {
  return std::ranges::all_of(after.columns, [&](const auto& column) {
    const auto old = before.columns.find(column.first);
    return old == before.columns.end() ? !column.second.any().template item<bool>() : old->second.equal(column.second);
  });
}

}  // namespace

bool LayerCache::tail_covers(const CachePart& rounded) const {
  return tail_.coverage().tokens > 0 && rounded.coverage().end > tail_.coverage().first;
}

ops::Segment LayerCache::covered_rows(CachePart& rounded, int64_t head) {
  if (is_thawed_ || !tail_covers(rounded)) return {};
  const ops::Segment all = rounded.segments()[head];
  const std::span positions(rounded.host_positions().const_data_ptr<int32_t>() + all.offset, all.length);
  const int64_t count = positions.end() - std::ranges::lower_bound(positions, tail_.coverage().first);
  return {all.end() - count, count};
}

int64_t LayerCache::open_length(int64_t head) {
  int64_t length = tail_.segments()[head].length;
  for (CachePart& part : rounded_) length += covered_rows(part, head).length;
  return length;
}

at::Tensor LayerCache::open_column(std::string_view name) {
  std::vector<at::Tensor> pieces;
  const size_t column = tail_.column(name);
  for (int64_t head = 0; head < tail_.heads(); ++head) {
    for (CachePart& part : rounded_) {
      const ops::Segment rows = covered_rows(part, head);
      if (rows.length > 0) pieces.push_back(part.plane(part.column(name)).narrow(0, rows.offset, rows.length));
    }
    pieces.push_back(tail_.head_rows(column, head));
  }
  return at::cat(pieces);
}

bool LayerCache::has_open_column(std::string_view name) const {
  const auto lacks = [&](const CachePart& part) { return tail_covers(part) && part.find_column(name) == 0; };
  return tail_.find_column(name) != 0 && std::ranges::none_of(rounded_, lacks);
}

std::vector<ops::ColumnRows> LayerCache::frozen_column(std::string_view name) {
  std::vector<ops::ColumnRows> parts;
  for (CachePart& part : rounded_) {
    if (!tail_covers(part)) continue;
    parts.push_back({part.plane(part.find_column(name))});
    for (int64_t head = 0; head < part.heads(); ++head) parts.back().heads.push_back(covered_rows(part, head));
  }
  return parts;
}

bool LayerCache::has_frozen_entries() const {
  return !is_thawed_ && std::ranges::any_of(rounded_, [&](const CachePart& part) { return tail_covers(part); });
}

CachePart& LayerCache::thaw() {
  if (!has_frozen_entries()) return tail_;
  const Coverage range = tail_.coverage();
  std::vector<Entries> pieces{copy_entries(tail_, list_entries(tail_))};
  for (CachePart& part : rounded_) {
    if (!tail_covers(part)) continue;
    const EntryList all = list_entries(part);
    pieces.push_back(decode_entries(part, all.where(all.between(range.first, range.end)), tail_.format()));
  }
  refill(tail_, merge_entries(pieces));
  is_thawed_ = true;
  return tail_;
}

CachePart& LayerCache::thaw_to_rewrite() {
  thaw();
  is_rewritten_ = is_thawed_;
  return tail_;
}

void LayerCache::refreeze() {
  if (!is_thawed_) return;
  const EntryList in_tail = list_entries(tail_);
  const at::Tensor is_copy = at::zeros({in_tail.size()}, at::kBool);
  for (CachePart& part : rounded_) {
    if (!tail_covers(part)) continue;
    const EntryList all = list_entries(part);
    const at::Tensor was_thawed = all.between(tail_.coverage().first, tail_.coverage().end);
    const at::Tensor places = at::searchsorted(in_tail.ids, all.ids);
    // One more id, which no entry has, answers for those after the tail's last.
    const at::Tensor survives = at::constant_pad_nd(in_tail.ids, {0, 1}, -1).index_select(0, places) == all.ids;
    const EntryList survivors = all.where(survives);
    const at::Tensor copies = places.masked_select(survives);
    is_copy.index_fill_(0, copies, true);

    Entries kept = copy_entries(part, survivors);
    const Entries edited = copy_entries(tail_, {survivors.ids, in_tail.rows.index_select(0, copies)});
    if (!is_rewritten_ && survives.equal(was_thawed) && have_same_columns(kept, edited)) continue;
    if (is_rewritten_) {
      // Decoded in the same company as before, so that not a bit differs in a row that was left alone.
      Entries thawed = decode_entries(part, all.where(was_thawed), tail_.format());
      const at::Tensor rows = upload(survives.masked_select(was_thawed).nonzero().flatten(), part.device());
      thawed.keys = thawed.keys.index_select(0, rows);
      thawed.values = thawed.values.index_select(0, rows);
      take_rewritten_rows(kept, part, thawed, edited);
    }
    kept.columns = edited.columns;
    refill(part, merge_entries(std::array{copy_entries(part, all.where(~was_thawed)), kept}));
  }
  refill(tail_, copy_entries(tail_, in_tail.where(~is_copy)));
  is_thawed_ = is_rewritten_ = false;
  drop_empty_rounded();
}

void LayerCache::make_exact(std::span<const at::Tensor> masks) {
  std::vector<EntryList> all;
  std::vector<at::Tensor> homeless(masks.begin(), masks.end());
  for (CachePart& part : rounded_) all.push_back(list_entries(part));
  const auto move_into = [&](CachePart& home) {
    std::vector<Entries> pieces;
    for (size_t i = 0; i < all.size(); ++i) {
      const at::Tensor own = homeless[i] & all[i].between(home.coverage().first, home.coverage().end);
      if (own.any().item<bool>()) pieces.push_back(decode_entries(rounded_[i], all[i].where(own), home.format()));
      homeless[i] = homeless[i] & ~own;
    }
    if (pieces.empty()) return;
    pieces.push_back(copy_entries(home, list_entries(home)));
    refill(home, merge_entries(pieces));
  };
  move_into(tail_);
  // A fixed part may reach around the tokens of another, so it comes last.
  for (const bool is_fixed : {false, true}) {
    for (auto& [rows, hold] : sealed_) {
      if ((hold == Hold::fixed) == is_fixed) move_into(rows);
    }
  }
  for (size_t i = 0; i < all.size(); ++i) {
    if (masks[i].any().item<bool>()) refill(rounded_[i], copy_entries(rounded_[i], all[i].where(~masks[i])));
  }
  drop_empty_rounded();
}

}  // namespace kvpress::detail
