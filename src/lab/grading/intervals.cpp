#include "grading/intervals.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <map>
#include <numeric>
#include <vector>

namespace kvpress::detail {
namespace {

constexpr double z = 1.959964;

std::vector<double> differences(std::span<const double> values, std::span<const double> others) {
  std::vector<double> each(values.size());
  std::ranges::transform(values, others, each.begin(), std::minus());
  return each;
}

/// Student's two-sided 95% quantile. Degrees of freedom count in whole numbers, and at least 1.
double student_quantile(double freedom) {
  constexpr std::array few{12.706, 4.303, 3.182, 2.776};
  const double whole = std::max(1.0, std::floor(freedom + 1e-9));
  // Beyond the table, the first terms of the quantile's expansion in 1 / freedom are within 1%.
  return whole <= few.size() ? few.at(static_cast<size_t>(whole) - 1) : z + 2.3723 / whole + 2.8225 / (whole * whole);
}

/// The mean of clustered values, and how sure it is.
struct ClusteredMean {
  double count = 0;
  double mean = 0;
  double spread = 0;    ///< The variance of the single values
  double variance = 0;  ///< Of the mean. Infinite for one cluster.
  double clusters = 0;  ///< As many of equal size as would weigh the same (Kish)

  ClusteredMean(std::span<const double> values, Clusters keys)
      : count(static_cast<double>(values.size())), mean(std::accumulate(values.begin(), values.end(), 0.0) / count) {
    struct Cluster {
      double size = 0;
      double excess = 0;
    };
    std::map<size_t, Cluster> by_key;
    for (size_t i = 0; i < values.size(); ++i) {
      Cluster& cluster = by_key[keys[i]];
      cluster.size += 1;
      cluster.excess += values[i] - mean;
      spread += (values[i] - mean) * (values[i] - mean) / count;
    }
    double squared_sizes = 0;
    for (const auto& [key, cluster] : by_key) {
      squared_sizes += cluster.size * cluster.size;
      // A cluster draws the mean towards itself by its share, which hides that much of its excess.
      if (cluster.size < count) variance += cluster.excess * cluster.excess / (count * (count - cluster.size));
    }
    if (by_key.size() == 1) variance = std::numeric_limits<double>::infinity();
    clusters = count * count / squared_sizes;
  }

  /// How many independent values would be as sure, as Korn and Graubard count them: less for the doubt in a variance
  /// from few clusters, and never below the number of those. Equal values do not show that a cluster holds any more.
  double effective_count() const {
    constexpr double rounding = 1e-20;
    if (spread < rounding) return clusters;
    const double doubt = std::pow(student_quantile(count - 1) / student_quantile(clusters - 1), 2);
    // A few clusters may happen to look like independent values, so one more counts as wholly alike.
    const double share_of_spread = (variance / spread * clusters + 1 / clusters) / (clusters + 1);
    return std::max(clusters, std::min(count, 1 / share_of_spread) * doubt);
  }
};

}  // namespace

Interval score_interval(std::span<const double> scores, Clusters clusters) {
  if (scores.empty()) return {0, 0, 1};
  const ClusteredMean sample(scores, clusters);
  const double n = sample.effective_count();
  const double mean = sample.mean;
  const double centre = (mean + z * z / (2 * n)) / (1 + z * z / n);
  const double reach = z * std::sqrt(std::max(0.0, mean * (1 - mean)) / n + z * z / (4 * n * n)) / (1 + z * z / n);
  return {mean, std::clamp(centre - reach, 0.0, mean), std::clamp(centre + reach, std::min(mean, 1.0), 1.0)};
}

Interval mean_interval(std::span<const double> values, Clusters clusters) {
  const ClusteredMean sample(values, clusters);
  const double reach = student_quantile(sample.clusters - 1) * std::sqrt(sample.variance);
  return {sample.mean, sample.mean - reach, sample.mean + reach};
}

Interval score_change_interval(std::span<const double> scores, std::span<const double> others, Clusters clusters) {
  if (scores.empty()) return {0, -1, 1};
  const ClusteredMean sample(differences(scores, others), clusters);
  const double pairs = sample.effective_count();
  const double mean = sample.mean;
  const double squares = pairs * (sample.spread + mean * mean) + 2;
  const double n = pairs + 2;
  const double centre = pairs * mean / n;
  const double reach = z * std::sqrt((squares / n - centre * centre) / n);
  return {mean, std::clamp(centre - reach, -1.0, mean), std::clamp(centre + reach, mean, 1.0)};
}

Interval mean_change_interval(std::span<const double> values, std::span<const double> others, Clusters clusters) {
  return mean_interval(differences(values, others), clusters);
}

}  // namespace kvpress::detail
