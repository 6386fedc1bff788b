#pragma once

#include <algorithm>

#include "ops/cpu/kernels/kernels.hpp"

namespace kvpress::ops::cpu {

/// The entries [begin, end) of a head's part that one query sees.
struct Visible {
  int64_t begin = 0;
  int64_t end = 0;
};

/// The number of entries at or before `position`.
inline int64_t entries_up_to(const HeadPart& part, int64_t position) {
  return std::upper_bound(part.positions, part.positions + part.keys.count, position) - part.positions;
}

inline Visible visible_from_position(const HeadPart& part, int64_t position, int64_t sliding_window) {
  return {sliding_window > 0 ? entries_up_to(part, position - sliding_window) : 0, entries_up_to(part, position)};
}

/// In one of `head.parts`, for a query whose own entry is among the open part's last `head.tokens`.
inline Visible visible_from_token(const HeadJob& head, const HeadPart& part, int64_t token, int64_t sliding_window) {
  const HeadPart& open = head.open();
  const int64_t own = open.keys.count - head.tokens + token;
  return {sliding_window > 0 ? entries_up_to(part, open.positions[own] - sliding_window) : 0,
          &part == &open ? own + 1 : part.keys.count};
}

}  // namespace kvpress::ops::cpu
