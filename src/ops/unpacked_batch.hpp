#pragma once

#include <kvpress/ops/attention.hpp>
#include <vector>

namespace kvpress::ops {

/// Whether any part is not plain.
bool has_packed_part(const AttentionSequence& sequence);

/// A batch with plain copies in place of packed parts, for kernels that read no others. A part has one copy,
/// however many sequences use it.
class UnpackedBatch {
 public:
  enum class Parts { shared, all };

  UnpackedBatch(std::span<const AttentionSequence> sequences, Parts which, at::ScalarType type);
  UnpackedBatch(const UnpackedBatch&) = delete;
  UnpackedBatch& operator=(const UnpackedBatch&) = delete;

  std::span<const AttentionSequence> sequences() const { return sequences_; }

 private:
  std::vector<AttentionSequence> sequences_;
  std::vector<std::vector<CachedHeads>> sealed_;
};

}  // namespace kvpress::ops
