#include <ATen/ATen.h>

#include <kvpress/core/upload.hpp>

#include "cache/entries.hpp"
#include "cache/layer_cache.hpp"

// How a press gets copies of entries, and puts its own in their place.
namespace kvpress::detail {

Entries LayerCache::entries_in(TokenRange range) {
  refreeze();
  std::vector<Entries> pieces{copy_entries(tail_, list_entries(tail_, range))};
  for (CachePart& part : rounded_) {
    if (part.coverage().first < range.end && range.first < part.coverage().end)
      pieces.push_back(decode_entries(part, list_entries(part, range), tail_.format()));
  }
  return merge_entries(pieces);
}

void LayerCache::replace_tail(const Replacement& replacement) {
  const EntryList all = list_entries(tail_);
  check_replacement(replacement, tail_, {tail_.coverage().first, tail_.coverage().end}, all.ids);
  const auto with_columns = [&](Entries entries) {
    for (const std::string& name : tail_.columns()) {
      const at::Tensor rows = all.rows.index_select(0, at::searchsorted(all.ids, entries.ids));
      entries.columns.emplace(name, tail_.plane(tail_.find_column(name)).index_select(0, upload(rows, tail_.device())));
    }
    return entries;
  };
  std::vector<RoundedBlock> blocks = replacement.rounded;
  for (RoundedBlock& block : blocks) {
    progress_ = {.until = std::max(progress_.until, block.end)};
    block.entries = with_columns(block.entries);
  }
  insert_rounded(rounded_.size(), blocks);
  refill(tail_, with_columns(replacement.exact));
}

void LayerCache::replace_rounded(TokenRange range, std::span<const RoundedBlock> blocks) {
  const auto goes = [&](const CachePart& part) {
    return range.first < part.coverage().end && part.coverage().end <= range.end;
  };
  const Entries none = copy_entries(tail_, list_entries(tail_, {}));
  std::vector<at::Tensor> ids{none.ids};
  for (CachePart& part : rounded_) {
    if (goes(part)) ids.push_back(list_entries(part).ids);
  }
  check_replacement({none, {blocks.begin(), blocks.end()}}, tail_, range, at::cat(ids));
  const size_t place = std::ranges::find_if(rounded_, goes) - rounded_.begin();
  std::erase_if(rounded_, goes);
  progress_.horizon = 0;  // No later entries are to join them.
  insert_rounded(place, blocks);
}

void LayerCache::keep_rounded_in(TokenRange range) {
  const auto goes = [&](const CachePart& part) {
    return part.coverage().end <= range.first || range.end <= part.coverage().first;
  };
  if (std::erase_if(rounded_, goes) > 0) progress_.horizon = 0;
}

void LayerCache::insert_rounded(size_t place, std::span<const RoundedBlock> blocks) {
  std::shared_ptr<const at::Tensor> calibration;
  for (const RoundedBlock& block : blocks) {
    if (block.entries.ids.size(0) == 0) continue;
    if (!calibration || !calibration->is_same(block.calibration)) {
      meter_->admit(static_cast<int64_t>(block.calibration.nbytes()));
      calibration = std::make_shared<const at::Tensor>(block.calibration);
    }
    CachePart& part = *rounded_.insert(rounded_.begin() + static_cast<int64_t>(place++),
                                       empty_rounded(calibration, block.key_format, block.value_format, block.first));
    part.seal();
    part.cover_until(block.end);
    refill(part, block.entries);
  }
}

}  // namespace kvpress::detail
