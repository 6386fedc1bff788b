#pragma once

#include <cmath>
#include <span>

namespace kvpress::detail {

struct Interval {
  double mean = 0;
  double low = 0;
  double high = 0;

  bool is_bounded() const { return std::isfinite(low) && std::isfinite(high); }
};

/// For each value, what it has in common with others, such as the context that its question is about. Only different
/// clusters are independent evidence. Where each value has its own, all these are the textbook intervals.
using Clusters = std::span<const size_t>;

/// Wilson's 95% interval, for the number of independent scores that the clusters are worth. For scores between 0 and 1
/// that are not all 0 or 1, it errs on the wide side.
Interval score_interval(std::span<const double> scores, Clusters clusters);

/// Student's 95% interval for the mean, from the spread between clusters. One cluster shows none, and bounds nothing.
Interval mean_interval(std::span<const double> values, Clusters clusters);

/// For the mean of `scores` minus that of `others`, which are of the same samples and between 0 and 1. It is Bonett and
/// Price's 95% interval, which adds one pair that differs each way, so that few differences do not pass for certainty.
Interval score_change_interval(std::span<const double> scores, std::span<const double> others, Clusters clusters);

/// The same for any values, as Student's interval of the differences.
Interval mean_change_interval(std::span<const double> values, std::span<const double> others, Clusters clusters);

}  // namespace kvpress::detail
