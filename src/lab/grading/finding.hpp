#pragma once

#include <fmt/ranges.h>

#include <algorithm>
#include <string>
#include <vector>

namespace kvpress::detail {

/// What a text gives as its answer: nothing, one answer, or several between which it leaves the reader undecided.
struct Finding {
  std::vector<std::string> candidates;

  /// Nothing for an empty text.
  static Finding of(std::string_view answer) { return answer.empty() ? Finding() : Finding{{std::string(answer)}}; }

  /// Unless `kind` takes it for one that is known.
  void add(std::string_view candidate, const auto& kind) {
    const auto is_same = [&](const std::string& known) { return kind.are_same(known, candidate); };
    if (std::ranges::none_of(candidates, is_same)) candidates.emplace_back(candidate);
  }
  Finding with(const Finding& other, const auto& kind) const {
    Finding both = *this;
    for (const std::string& candidate : other.candidates) both.add(candidate, kind);
    return both;
  }

  bool empty() const { return candidates.empty(); }
  bool is_undecided() const { return candidates.size() > 1; }
  /// Empty unless there is exactly one.
  std::string answer() const { return candidates.size() == 1 ? candidates.front() : ""; }
  std::string shown() const { return fmt::to_string(fmt::join(candidates, " | ")); }
};

/// A reply's answer, held against a reference.
struct Comparison {
  std::string wanted;
  Finding given;
  bool is_right = false;
};

}  // namespace kvpress::detail
