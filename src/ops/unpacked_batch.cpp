#include "ops/unpacked_batch.hpp"

#include <ATen/ATen.h>

#include <kvpress/ops/rows.hpp>
#include <map>

#include "ops/backend.hpp"
#include "ops/calibration.hpp"
#include "ops/parts.hpp"

namespace kvpress::ops {
namespace {

/// Whether two parts have the same plain rows. Their positions and biases may differ.
bool unpack_alike(const CachedHeads& a, const CachedHeads& b) {
  if (a.keys.size(0) != b.keys.size(0) || a.format != b.format || format_of_values(a) != format_of_values(b))
    return false;
  if (!a.calibration.defined() || !b.calibration.defined()) return a.calibration.defined() == b.calibration.defined();
  return bytes(a.calibration) == bytes(b.calibration) && std::ranges::equal(a.heads, b.heads);
}

/// `users` unpack alike.
void unpack_for(std::span<CachedHeads* const> users, at::ScalarType type) {
  const CachedHeads& first = *users[0];
  const at::Tensor keys = plain_keys(first).to(type).contiguous();
  const at::Tensor values = plain_values(first).to(type).contiguous();
  for (CachedHeads* const user : users) {
    user->keys = keys;
    user->values = values;
    user->format = {row_type(type), keys.size(1)};
    user->value_format.reset();
    user->calibration.reset();
  }
}

}  // namespace

bool has_packed_part(const AttentionSequence& sequence) {
  return any_part(sequence, [](const CachedHeads& part) { return !is_plain(part); });
}

UnpackedBatch::UnpackedBatch(std::span<const AttentionSequence> sequences, Parts which, at::ScalarType type)
    : sequences_(sequences.begin(), sequences.end()) {
  std::multimap<std::pair<const std::byte*, const std::byte*>, std::vector<CachedHeads*>> users_of_rows;
  const auto note = [&](CachedHeads& part) {
    if (is_plain(part)) return;
    const std::pair planes{bytes(part.keys), bytes(part.values)};
    for (auto [known, end] = users_of_rows.equal_range(planes); known != end; ++known) {
      if (unpack_alike(*known->second[0], part)) return known->second.push_back(&part);
    }
    users_of_rows.emplace(planes, std::vector{&part});
  };
  sealed_.reserve(sequences_.size());
  for (AttentionSequence& sequence : sequences_) {
    note(sequence.cache);
    std::ranges::for_each(sealed_.emplace_back(sequence.sealed.begin(), sequence.sealed.end()), note);
    sequence.sealed = sealed_.back();
  }
  for (const auto& [rows, users] : users_of_rows) {
    if (which == Parts::all || users.size() > 1) unpack_for(users, type);
  }
}

}  // namespace kvpress::ops
