#include "grading/intervals.hpp"

#include <algorithm>
#include <array>
#include <cmath>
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

}  // namespace

Interval score_interval(std::span<const double> scores) {
  if (scores.empty()) return {0, 0, 1};
  const auto n = static_cast<double>(scores.size());
  const double mean = std::accumulate(scores.begin(), scores.end(), 0.0) / n;
  const double centre = (mean + z * z / (2 * n)) / (1 + z * z / n);
  const double reach = z * std::sqrt(std::max(0.0, mean * (1 - mean)) / n + z * z / (4 * n * n)) / (1 + z * z / n);
  return {mean, std::clamp(centre - reach, 0.0, mean), std::clamp(centre + reach, std::min(mean, 1.0), 1.0)};
}

Interval mean_interval(std::span<const double> values) {
  const auto n = static_cast<double>(values.size());
  const double mean = std::accumulate(values.begin(), values.end(), 0.0) / n;
  if (values.size() < 2) return {mean, mean, mean};
  double squares = 0;
  for (const double value : values) squares += (value - mean) * (value - mean);
  constexpr std::array few{12.706, 4.303, 3.182, 2.776};
  // Beyond the table, the first terms of the quantile's expansion in 1 / (n − 1) are within 1%.
  const double t =
      values.size() - 2 < few.size() ? few[values.size() - 2] : z + 2.3723 / (n - 1) + 2.8225 / ((n - 1) * (n - 1));
  const double reach = t * std::sqrt(squares / (n - 1) / n);
  return {mean, mean - reach, mean + reach};
}

Interval score_change_interval(std::span<const double> scores, std::span<const double> others) {
  if (scores.empty()) return {0, -1, 1};
  const std::vector<double> each = differences(scores, others);
  const double sum = std::accumulate(each.begin(), each.end(), 0.0);
  const double squares = std::inner_product(each.begin(), each.end(), each.begin(), 2.0);
  const auto n = static_cast<double>(each.size() + 2);
  const double mean = sum / (n - 2);
  const double centre = sum / n;
  const double reach = z * std::sqrt((squares / n - centre * centre) / n);
  return {mean, std::clamp(centre - reach, -1.0, mean), std::clamp(centre + reach, mean, 1.0)};
}

Interval mean_change_interval(std::span<const double> values, std::span<const double> others) {
  return mean_interval(differences(values, others));
}

}  // namespace kvpress::detail
