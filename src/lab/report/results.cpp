#include "report/results.hpp"

#include <map>
#include <set>

namespace kvpress::detail {
namespace {

using Measure = double Outcome::*;

Interval interval_of(const Result& result, Measure measure, const auto& estimate) {
  std::vector<double> values;
  std::vector<size_t> clusters;
  for (const Outcome& outcome : result.outcomes) {
    if (!outcome.is_graded) continue;
    values.push_back(outcome.*measure);
    clusters.push_back(outcome.item->cluster);
  }
  return estimate(values, clusters);
}

Difference change_of(const Result& result, const Result& baseline, Measure measure, const auto& estimate) {
  std::map<Item::Key, double> by_item;
  for (const Outcome& outcome : baseline.outcomes) {
    if (outcome.is_graded) by_item[outcome.item->key()] = outcome.*measure;
  }
  std::vector<double> values;
  std::vector<double> partners;
  std::vector<size_t> clusters;
  for (const Outcome& outcome : result.outcomes) {
    const auto partner = by_item.find(outcome.item->key());
    if (!outcome.is_graded || partner == by_item.end()) continue;
    values.push_back(outcome.*measure);
    partners.push_back(partner->second);
    clusters.push_back(outcome.item->cluster);
  }
  return {values.size(), estimate(values, partners, clusters)};
}

}  // namespace

int64_t Result::hit_token_limit() const {
  return count([](const Outcome& outcome) { return outcome.hit_token_limit.value_or(false); });
}

Interval Result::score() const {
  if (!is_text()) return interval_of(*this, &Outcome::score, score_interval);
  const Interval logarithm = interval_of(*this, &Outcome::score, mean_interval);
  return {std::exp(logarithm.mean), std::exp(logarithm.low), std::min(1.0, std::exp(logarithm.high))};
}

Difference Result::score_change(const Result& baseline) const {
  if (!is_text()) return change_of(*this, baseline, &Outcome::score, score_change_interval);
  const auto [pairs, log_ratio] = change_of(*this, baseline, &Outcome::score, mean_change_interval);
  const double base = baseline.score().mean;
  return {pairs,
          {base * std::expm1(log_ratio.mean), base * std::expm1(log_ratio.low), base * std::expm1(log_ratio.high)}};
}

int64_t Result::turned_wrong(const Result& baseline) const {
  std::set<Item::Key> right;
  for (const Outcome& outcome : baseline.outcomes) {
    if (outcome.is_right()) right.insert(outcome.item->key());
  }
  return count([&](const Outcome& outcome) { return !outcome.is_right() && right.contains(outcome.item->key()); });
}

Interval Result::kl() const {
  const Interval kl = interval_of(*this, &Outcome::kl, mean_interval);
  return {kl.mean, std::max(0.0, kl.low), kl.high};
}

bool Result::is_clearly_better(const Result& other) const {
  const Interval change = score_change(other).interval;
  if (change.low > 0 || change.high < 0) return change.low > 0;
  return change_of(*this, other, &Outcome::kl, mean_change_interval).interval.high < 0;
}

}  // namespace kvpress::detail
