#include "sweep/sweep.hpp"

namespace kvpress::detail {

OrderedJson SweepPoint::json() const {
  OrderedJson fields{{"press", typed}, {"spec", press.spec()}, {"compression_ratio", nullptr}, {"budget", nullptr}};
  if (budget && budget->as_ratio()) fields["compression_ratio"] = *budget->as_ratio();
  if (budget && budget->as_count()) fields["budget"] = *budget->as_count();
  return fields;
}

std::vector<SweepPoint> make_sweep(const Registry& registry, std::vector<std::string> specs,
                                   std::span<const double> ratios, std::span<const int64_t> counts,
                                   const Notify& warn) {
  if (specs.empty()) specs.emplace_back("none");
  std::vector<std::optional<Budget>> budgets;
  for (const double ratio : ratios) budgets.emplace_back(Budget::ratio(ratio));
  for (const int64_t count : counts) budgets.emplace_back(Budget::count(count));
  if (budgets.empty()) budgets.emplace_back();
  std::vector<SweepPoint> sweep;
  for (const std::string& spec : specs) {
    const AnyPress press = registry.make(spec);
    // It has a size of its own, so a sweep sets several of its specs beside the ratios of other presses.
    if (press && press->press_name() == "auto") {
      sweep.push_back({spec, std::nullopt, press});
      continue;
    }
    for (const std::optional<Budget>& budget : budgets) {
      sweep.push_back({spec, budget, press});
      try {
        if (budget) sweep.back().press = press.with(*budget);
      } catch (const TakesNoBudget& error) {
        warn(error.what());  // One such press should not stop a sweep of many.
      }
    }
  }
  return sweep;
}

}  // namespace kvpress::detail
