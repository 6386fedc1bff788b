#pragma once

#include <ATen/core/Tensor.h>

#include <kvpress/core/rope.hpp>
#include <kvpress/ops/row_format.hpp>

// What a LayerCache is given to make rounded parts of.
namespace kvpress::detail {

/// One calibration serves about this many positions.
constexpr int64_t calibrated_tokens = 2048;
/// Fewer entries for each head do not pay for a calibration, and wait for more.
constexpr int64_t least_calibrated_entries = 8;

/// All that one entry of a rounded part takes. A bias is a column.
constexpr int64_t rounded_row_bytes(RowFormat keys, RowFormat values, int64_t columns) {
  return keys.bytes() + values.bytes() + 4 * (1 + columns);
}

constexpr int64_t calibration_bytes(int64_t heads, int64_t dim) { return heads * 3 * dim * 2; }

/// The tokens whose exact entries are to be rounded, and how.
struct RoundingRun {
  int64_t first = 0;
  int64_t end = 0;
  int64_t last_end = 0;  ///< A new calibration need not hold for later runs that go past this position.
  RowFormat key_format;
  RowFormat value_format;
  const Rope* rope = nullptr;
  /// [heads, dim]: the sum of the squares of the queries' channels. Undefined if no queries were seen.
  at::Tensor query_energy;
};

}  // namespace kvpress::detail
