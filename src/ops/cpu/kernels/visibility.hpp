#pragma once

#include <algorithm>

#include "ops/cpu/kernels/kernels.hpp"

namespace kvpress::ops::cpu {

/// The entries [begin, end) of a head that one query sees.
struct Visible {
  int64_t begin = 0;
  int64_t end = 0;
};

/// The number of entries at or before `position`.
inline int64_t entries_up_to(const HeadJob& head, int64_t position) {
  return std::upper_bound(head.positions, head.positions + head.keys.count, position) - head.positions;
}

inline Visible visible_from_position(const HeadJob& head, int64_t position, int64_t sliding_window) {
  return {sliding_window > 0 ? entries_up_to(head, position - sliding_window) : 0, entries_up_to(head, position)};
}

/// For a query whose own entry is among the head's last `tokens`.
inline Visible visible_from_token(const HeadJob& head, int64_t token, int64_t sliding_window) {
  const int64_t own = head.keys.count - head.tokens + token;
  return {sliding_window > 0 ? entries_up_to(head, head.positions[own] - sliding_window) : 0, own + 1};
}

}  // namespace kvpress::ops::cpu
