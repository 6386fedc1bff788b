#pragma once

#include <cstdint>
#include <vector>

namespace kvpress {

using TokenId = int32_t;

/// The positions [first, end).
struct TokenRange {
  int64_t first = 0;
  int64_t end = 0;

  int64_t size() const { return end - first; }

  /// As few ranges of about one size as have at most `most` positions.
  std::vector<TokenRange> split(int64_t most) const {
    const int64_t count = (size() + most - 1) / most;
    std::vector<TokenRange> parts;
    for (int64_t i = 0; i < count; ++i) parts.push_back({first + size() * i / count, first + size() * (i + 1) / count});
    return parts;
  }
};

}  // namespace kvpress
