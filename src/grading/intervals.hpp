#pragma once

#include <span>

namespace kvpress::detail {

struct Interval {
  double mean = 0;
  double low = 0;
  double high = 0;
};

/// Wilson's 95% interval. For scores between 0 and 1 that are not all 0 or 1, it errs on the wide side.
Interval score_interval(std::span<const double> scores);

/// Student's 95% interval for the mean. One value has no spread to show.
Interval mean_interval(std::span<const double> values);

}  // namespace kvpress::detail
