#include "ops/unpacked_batch.hpp"

#include <ATen/ATen.h>

#include <kvpress/ops/rows.hpp>
#include <map>

#include "ops/backend.hpp"
#include "ops/parts.hpp"

namespace kvpress::ops {
namespace {

/// `users` have the same quantized rows.
void unpack_for(std::span<CachedHeads* const> users, at::ScalarType type) {
  const CachedHeads& first = *users[0];
  const at::Tensor keys = reference::decode_rows(first.keys, first.format).to(type).contiguous();
  const at::Tensor values = reference::decode_rows(first.values, first.format).to(type).contiguous();
  for (CachedHeads* const user : users) {
    user->keys = keys;
    user->values = values;
    user->format.type = row_type(type);
  }
}

}  // namespace

bool has_quantized_part(const AttentionSequence& sequence) {
  return any_part(sequence, [](const CachedHeads& part) { return part.format.quantized(); });
}

UnpackedBatch::UnpackedBatch(std::span<const AttentionSequence> sequences, Parts which, at::ScalarType type)
    : sequences_(sequences.begin(), sequences.end()) {
  std::map<std::tuple<const std::byte*, const std::byte*, int64_t, RowType>, std::vector<CachedHeads*>> users_of_rows;
  const auto note = [&](CachedHeads& part) {
    if (part.format.quantized())
      users_of_rows[{bytes(part.keys), bytes(part.values), part.keys.size(0), part.format.type}].push_back(&part);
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
