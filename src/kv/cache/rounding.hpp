#pragma once

#include <ATen/core/Tensor.h>

#include <kvpress/cache/replacement.hpp>
#include <kvpress/core/rope.hpp>
#include <kvpress/ops/row_format.hpp>

// What a LayerCache is given to make rounded parts of.
namespace kvpress::detail {

/// One calibration serves about this many positions.
constexpr int64_t calibrated_tokens = 2048;
/// Fewer entries for each head do not pay for a calibration, and wait for more.
constexpr int64_t least_calibrated_entries = 8;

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
