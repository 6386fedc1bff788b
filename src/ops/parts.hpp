#pragma once

#include <algorithm>
#include <kvpress/ops/attention.hpp>

// Walks over the parts of a sequence, sealed and open.
namespace kvpress::ops {

inline RowFormat format_of_values(const CachedHeads& part) { return part.value_format.value_or(part.format); }

/// Whether a part's rows are its keys and values themselves, in one floating type.
inline bool is_plain(const CachedHeads& part) {
  return !part.format.quantized() && format_of_values(part) == part.format && !part.calibration.defined();
}

/// Whether two parts are the very same entries, as forks share them.
inline bool is_same_part(const CachedHeads& one, const CachedHeads& other) {
  return one.keys.is_same(other.keys) && one.values.is_same(other.values) && one.bias.is_same(other.bias) &&
         one.calibration.is_same(other.calibration) && one.format == other.format &&
         one.value_format == other.value_format && std::ranges::equal(one.heads, other.heads);
}

bool any_part(const AttentionSequence& sequence, const auto& holds) {
  return holds(sequence.cache) || std::ranges::any_of(sequence.sealed, holds);
}

inline bool has_bias(const AttentionSequence& sequence) {
  return any_part(sequence, [](const CachedHeads& part) { return part.bias.defined(); });
}

/// Calls visit(part, segment) for each part in which a head has entries, the open one last.
void for_head_parts(const AttentionSequence& sequence, int64_t head, const auto& visit) {
  for (const CachedHeads& part : sequence.sealed) {
    if (part.heads[head].length > 0) visit(part, part.heads[head]);
  }
  visit(sequence.cache, sequence.cache.heads[head]);
}

/// The heads of all parts of all sequences, empty or not.
inline size_t count_head_parts(std::span<const AttentionSequence> sequences) {
  size_t count = 0;
  for (const AttentionSequence& sequence : sequences)
    count += sequence.cache.heads.size() * (sequence.sealed.size() + 1);
  return count;
}

}  // namespace kvpress::ops
