#pragma once

#include <cstdint>
#include <optional>

namespace kvpress {

/// How much of a cache a press keeps.
class Budget {
 public:
  /// Removes the fraction `removed`, which must lie in [0, 1).
  static Budget ratio(double removed);
  /// Keeps `entries` per head: their mean, for a press that shares them out among heads or layers.
  static Budget count(int64_t entries);

  /// Entries kept of `entries`: min(count, n), or floor(n × (1 − ratio)) and at least 1 unless n is 0.
  int64_t kept(int64_t entries) const;

  std::optional<double> as_ratio() const { return count_ == 0 ? std::optional(ratio_) : std::nullopt; }
  std::optional<int64_t> as_count() const { return count_ != 0 ? std::optional(count_) : std::nullopt; }

  bool operator==(const Budget&) const = default;

 private:
  Budget(double removed, int64_t entries) : ratio_(removed), count_(entries) {}

  double ratio_;
  int64_t count_;  // 0 for a ratio
};

/// floor(whole × fraction) as on paper: 0.29 of 100 is 29, although the product of the two doubles is below it.
int64_t floor_share(int64_t whole, double fraction);

}  // namespace kvpress
