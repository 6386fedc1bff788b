#pragma once

#include <string>
#include <vector>

#include "grading/intervals.hpp"

namespace kvpress::detail {

/// Results as people read them, in a terminal or on a page. All its strings are text.
struct ResultTable {
  std::vector<std::string> header;
  std::string alignments;  ///< An 'l' or an 'r' for each column
  std::vector<std::vector<std::string>> rows;

  /// `marked` has the indices of rows to set off.
  std::string html(const std::vector<size_t>& marked = {}) const;
};

/// As "-0.12 (-0.20 to -0.03)", with each number times `factor`.
std::string format_change(const Interval& change, int decimals, double factor = 1);

}  // namespace kvpress::detail
