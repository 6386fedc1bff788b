#pragma once

#include <fmt/format.h>

#include <algorithm>
#include <functional>
#include <optional>
#include <string>
#include <vector>

namespace kvpress::detail {

/// Results as people read them, in a terminal or on a page. All its strings are text.
struct ResultTable {
  std::vector<std::string> header;
  std::string alignments;  ///< An 'l' or an 'r' for each column
  std::vector<std::vector<std::string>> rows;
  std::vector<size_t> marked;  ///< The rows that a page sets off

  /// Adds a column with the `cell` of each of `results`, unless all of those are `blank`.
  void add(std::string title, char alignment, const auto& results, const auto& cell,
           const std::optional<std::string>& blank = {}) {
    std::vector<std::string> cells;
    for (const auto& result : results) cells.push_back(fmt::to_string(std::invoke(cell, result)));
    if (std::ranges::all_of(cells, [&](const std::string& text) { return text == blank; })) return;
    header.push_back(std::move(title));
    alignments += alignment;
    rows.resize(cells.size());
    for (size_t i = 0; i < cells.size(); ++i) rows[i].push_back(std::move(cells[i]));
  }
};

}  // namespace kvpress::detail
