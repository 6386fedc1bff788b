#pragma once

#include <ATen/core/Tensor.h>

#include <kvpress/ops/segment.hpp>
#include <span>
#include <vector>

namespace kvpress::ops {

/// What one head is sure to keep. The three counts together may not exceed its length.
struct Quota {
  int64_t first = 0;  ///< Leading entries, whatever their score.
  int64_t last = 0;   ///< Trailing entries, whatever their score.
  int64_t best = 0;   ///< The highest scores among the others. Of equal scores, the later entry wins.

  int64_t total() const { return first + last + best; }
};

/// A top-k for each head, and then one across the heads.
struct TopK {
  at::Tensor scores;  ///< [entries], float32, contiguous: the heads' entries one after another, without gaps
  std::span<const Segment> heads;
  std::span<const Quota> quotas;  ///< One for each head.
  /// Further entries: the highest scores that the quotas left, in any head. Of equal scores the later position wins,
  /// and then the later head.
  int64_t shared = 0;
  at::Tensor positions;  ///< [rows], int32, laid out by `heads`. Needed only if `shared` is not 0.
};

/// Results stay on the scores' device, so that no op has to wait for it.
struct Selected {
  at::Tensor keep;       ///< [entries], bool
  at::Tensor counts;     ///< [heads], int64
  at::Tensor nan_found;  ///< [1], int64: not 0 if a score was NaN. NaN ranks above +inf, and −0 equals +0.
};

/// Segmented top-k by radix select.
Selected select(const TopK& top);

/// New, smaller buffers. Head h starts at row (counts[0] + … + counts[h − 1]) + h × slack.
struct Compacted {
  std::vector<at::Tensor> planes;  ///< Each [kept + heads × slack, ...]
  at::Tensor counts;               ///< [heads], int64
  at::Tensor nan_found;            ///< As in Selected; undefined from compact().
};

/// Copies the rows that `keep` ([entries], bool) marks, in order, out of each plane: a contiguous [rows, ...] tensor of
/// any type, laid out by `heads`. It reads the number of survivors from the device.
Compacted compact(std::span<const at::Tensor> planes, std::span<const Segment> heads, const at::Tensor& keep,
                  int64_t slack);

/// select() and compact() in one op, with no mask between them and no read from the device.
Compacted select_and_compact(std::span<const at::Tensor> planes, const TopK& top, int64_t slack);

}  // namespace kvpress::ops
