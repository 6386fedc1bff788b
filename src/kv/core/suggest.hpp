#pragma once

#include <algorithm>
#include <numeric>
#include <string>
#include <string_view>
#include <vector>

namespace kvpress::detail {

inline size_t edit_distance(std::string_view a, std::string_view b) {
  std::vector<size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : a) {
    size_t diagonal = row[0]++;
    for (size_t j = 1; j <= b.size(); ++j) {
      const size_t best = std::min({row[j] + 1, row[j - 1] + 1, diagonal + (letter == b[j - 1] ? 0 : 1)});
      diagonal = row[j];
      row[j] = best;
    }
  }
  return row.back();
}

/// "; did you mean 'x'?" for the nearest of `names`, or nothing if there are none.
inline std::string suggest(std::string_view typed, const std::vector<std::string>& names) {
  if (names.empty()) return "";
  typed = typed.substr(0, 100);
  const auto distance = [&](const std::string& name) {
    return name.find(typed) != name.npos ? 0 : edit_distance(typed, name);
  };
  return "; did you mean '" + *std::ranges::min_element(names, {}, distance) + "'?";
}

}  // namespace kvpress::detail
