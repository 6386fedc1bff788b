#pragma once

#include <kvpress/press/registry.hpp>

#include "core/json.hpp"
#include "core/notify.hpp"

namespace kvpress::detail {

/// One press at one budget.
struct SweepPoint {
  std::string typed;  ///< The spec as the user gave it
  std::optional<Budget> budget;
  AnyPress press;

  /// `press`, `spec`, `compression_ratio` and `budget`.
  OrderedJson json() const;
};

/// Every pairing of the specs and the budgets, which are `ratios` and `counts`. No specs stand for `none`, and no
/// budgets for each press's own. A press that takes no budget comes once.
std::vector<SweepPoint> make_sweep(const Registry& registry, std::vector<std::string> specs,
                                   std::span<const double> ratios, std::span<const int64_t> counts, const Notify& warn);

}  // namespace kvpress::detail
