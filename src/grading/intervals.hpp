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

/// For the mean of `scores` minus that of `others`, which are of the same samples and between 0 and 1. It is Bonett and
/// Price's 95% interval, which adds one pair that differs each way, so that few differences do not pass for certainty.
Interval score_change_interval(std::span<const double> scores, std::span<const double> others);

/// The same for any values, as Student's interval of the differences.
Interval mean_change_interval(std::span<const double> values, std::span<const double> others);

}  // namespace kvpress::detail
