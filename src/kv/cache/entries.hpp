#pragma once

#include <kvpress/cache/replacement.hpp>

#include "cache/cache_part.hpp"

// Moving entries between parts.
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

/// Those in `range`, or all. It may wait for the device.
EntryList list_entries(CachePart& part, TokenRange range);
inline EntryList list_entries(CachePart& part) { return list_entries(part, {0, part.coverage().end}); }
Entries copy_entries(const CachePart& part, const EntryList& list);
/// With keys and values as plain rows of `format`, however the part holds them.
Entries decode_entries(const CachePart& part, const EntryList& list, RowFormat format);
/// Throws unless `replacement` is made of entries with ids among `all`, which lie in `range`, in rows that kernels can
/// read beside those of `part`.
void check_replacement(const Replacement& replacement, const CachePart& part, TokenRange range, const at::Tensor& all);
/// Replaces what the part holds.
void refill(CachePart& part, const Entries& entries);

}  // namespace kvpress::detail
