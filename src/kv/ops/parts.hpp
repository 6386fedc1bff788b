#pragma once

#include <algorithm>
#include <kvpress/ops/attention.hpp>
#include <vector>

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

using PartRefs = std::vector<const CachedHeads*>;

inline PartRefs refs_to(std::span<const CachedHeads> parts) {
  PartRefs refs;
  for (const CachedHeads& part : parts) refs.push_back(&part);
  return refs;
}

struct DividedParts {
  PartRefs shared;
  PartRefs own;
};

/// Divides `parts` into those that are among `others` and the rest. Forks keep their parts' order, so it looks for each
/// only after the last that it found.
inline DividedParts divide_parts(std::span<const CachedHeads> parts, const PartRefs& others) {
  DividedParts divided;
  auto next = parts.begin();
  for (const CachedHeads* const other : others) {
    const auto found =
        std::find_if(next, parts.end(), [&](const CachedHeads& part) { return is_same_part(part, *other); });
    if (found == parts.end()) continue;
    while (next != found) divided.own.push_back(&*next++);
    divided.shared.push_back(&*next++);
  }
  while (next != parts.end()) divided.own.push_back(&*next++);
  return divided;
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
