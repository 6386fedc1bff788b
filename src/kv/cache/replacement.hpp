#pragma once

#include "cache/entries.hpp"

namespace kvpress::detail {

/// Entries that are rounded already, with one calibration. Heads may be empty.
struct RoundedBlock {
  at::Tensor calibration;
  RowFormat key_format;  ///< Both are quantized.
  RowFormat value_format;
  int64_t first = 0;  ///< The positions lie in [first, end).
  int64_t end = 0;
  Entries entries;
};

/// What is to stand in place of a tail's entries: some of the same, each once, with other keys, values or columns.
struct Replacement {
  Entries exact;
  std::vector<RoundedBlock> rounded;
};

}  // namespace kvpress::detail
