#pragma once

#include <map>

#include "cache/cache_part.hpp"

// Moving entries between parts. An entry goes by its id, head × 2^32 + position, so a part's ids rise, and the host
// can match and merge them.
namespace kvpress::detail {

/// Names some of a part's entries, until the part is edited. Its tensors are [entries], on the CPU.
struct EntryList {
  at::Tensor ids;
  at::Tensor rows;  ///< In the part's planes

  int64_t size() const { return ids.size(0); }
  /// A mask of those with a position in [first, end).
  at::Tensor between(int64_t first, int64_t end) const;
  EntryList where(const at::Tensor& mask) const { return {ids.masked_select(mask), rows.masked_select(mask)}; }
};

/// Copies of entries, packed, which belong to no part.
struct Entries {
  at::Tensor ids;  ///< On the CPU
  at::Tensor keys;
  at::Tensor values;
  std::map<std::string, at::Tensor> columns;

  std::vector<int64_t> lengths(int64_t heads) const;
};

/// The ids of the entries that `mask` ([heads, count], on the CPU) marks, from this head and position on.
at::Tensor ids_in(const at::Tensor& mask, int64_t first_head, int64_t first_position);
at::Tensor positions_in(const at::Tensor& ids);
/// All of them. It may wait for the device.
EntryList list_entries(CachePart& part);
Entries copy_entries(const CachePart& part, const EntryList& list);
/// With keys and values as plain rows of `format`, however the part holds them.
Entries decode_entries(const CachePart& part, const EntryList& list, RowFormat format);
/// In the order of their ids. An entry has 0 in the columns that only others had.
Entries merge_entries(std::span<const Entries> all);
/// Replaces what the part holds.
void refill(CachePart& part, const Entries& entries);

}  // namespace kvpress::detail
