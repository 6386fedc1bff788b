#include <kvpress/core/budget.hpp>
#include <limits>

#include "support/errors.hpp"

using kvpress::Budget;

TEST_CASE("a ratio keeps what integer arithmetic says") {
  int64_t wrong = 0;
  for (const int64_t denominator : {3, 6, 7, 10, 100, 322, 1000}) {
    for (int64_t removed = 0; removed < denominator; ++removed) {
      const auto budget = Budget::ratio(static_cast<double>(removed) / static_cast<double>(denominator));
      for (const int64_t entries : {1, 2, 10, 41, 100, 322, 4096, 131'072, 100'000'000}) {
        wrong += budget.kept(entries) != std::max<int64_t>(1, entries * (denominator - removed) / denominator);
      }
    }
  }
  CHECK(wrong == 0);
  CHECK(Budget::ratio(0.9).kept(10) == 1);
  CHECK(Budget::ratio(0.9).kept(100) == 10);
  CHECK(Budget::ratio(0.9).kept(0) == 0);
}

TEST_CASE("a count keeps that many, or all there are") {
  for (const int64_t entries : {0, 255, 256, 257, 322}) {
    CHECK(Budget::count(256).kept(entries) == std::min<int64_t>(entries, 256));
  }
}

TEST_CASE("impossible budgets are refused") {
  for (const double ratio : {-0.1, 1.0, 50.0, std::numeric_limits<double>::quiet_NaN()}) {
    CHECK_REFUSED(Budget::ratio(ratio), "[0, 1)");
  }
  CHECK_REFUSED(Budget::count(0), "at least 1");
}
