#include <algorithm>
#include <cmath>
#include <kvpress/core/budget.hpp>
#include <limits>

#include "core/fail.hpp"

namespace kvpress {

Budget Budget::ratio(double removed) {
  if (!(removed >= 0 && removed < 1)) detail::fail("a compression ratio must be in [0, 1), but got {}", removed);
  return {removed, 0};
}

Budget Budget::count(int64_t entries) {
  if (entries < 1) detail::fail("a budget must be at least 1 entry per head, but got {}", entries);
  return {0, entries};
}

int64_t Budget::kept(int64_t entries) const {
  return std::min(entries, count_ != 0 ? count_ : std::max<int64_t>(1, floor_share(entries, 1 - ratio_)));
}

int64_t floor_share(int64_t whole, double fraction) {
  // The fraction is within one epsilon of the number that was meant, and the product adds less than another.
  return static_cast<int64_t>(
      std::floor(static_cast<double>(whole) * (fraction + 2 * std::numeric_limits<double>::epsilon())));
}

}  // namespace kvpress
