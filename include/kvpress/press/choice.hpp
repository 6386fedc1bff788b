#pragma once

#include <cstdint>
#include <kvpress/ops/row_format.hpp>
#include <optional>

namespace kvpress {

/// What the press `auto` made of one document, chunk or block of turns, before any later press. Protected tokens are
/// not counted, nor are the layers that only keep a sliding window.
struct Choice {
  int64_t tokens = 0;
  int64_t bytes = 0;                    ///< With all bookkeeping
  int64_t uncompressed_bytes = 0;       ///< Of the keys and values in the model's type
  double kept = 1;                      ///< The share of the entries
  RowType key_type = RowType::float32;  ///< Of most entries, as is the next
  RowType value_type = RowType::float32;
  /// The KL divergence from the uncompressed text, in nats a token, over the answers to questions that the fit has not
  /// seen. None if there was no exam: one serves a whole document, and it needs logits.
  std::optional<double> expected_kl;

  double shrink() const { return static_cast<double>(uncompressed_bytes) / static_cast<double>(bytes); }
  bool operator==(const Choice&) const = default;
};

}  // namespace kvpress
