#pragma once

#include <kvpress/press/runner.hpp>

namespace kvpress {

/// Evicts, fits and quantizes each document, or a chat's older turns, to a size or to an estimated loss.
/// Session::choices() tells what it did.
struct AutoPress : Press<AutoPress> {
  static constexpr std::string_view name = "auto";
  static constexpr std::string_view summary = "evicts, fits and quantizes, for a given size or an estimated loss";
  static constexpr double default_max_kl = 0.01;
  static constexpr int64_t most_shrink = 64;
  /// A shorter text is not pressed, unless it is a chat's.
  static constexpr int64_t least_tokens = 64;
  /// The most that it repeats and fits together. The work for a token grows with it.
  static constexpr int64_t most_fitted_tokens = 1024;
  std::optional<double> shrink;
  std::optional<double> max_kl;

  static void options(auto& self, auto&& option) {
    option("shrink", self.shrink, "make the cache this many times smaller, bookkeeping counted",
           Range{.lowest = 1, .highest = most_shrink, .excludes_lowest = true});
    option("max_kl", self.max_kl,
           "or find a small cache whose estimated loss is within this, which is no bound; 0.01 if neither is given",
           Range::above(0));
  }

  void validate() const override {
    if (shrink && max_kl) refuse("give shrink or max_kl, not both");
  }

  void set_budget(Budget /*budget*/) override {
    throw TakesNoBudget("auto takes no compression ratio or budget; write auto(shrink=8) or auto(max_kl=0.01)");
  }

  Schedule schedule() const override {
    // For a size, it works on one chunk after another.
    return {.whole_context = true,
            .shrink = shrink.value_or(1),
            .working_copies = 5,
            .most_working_tokens = shrink ? most_fitted_tokens : Needs::all,
            .tends_chats = true};
  }
  int64_t revision() const override { return 1; }
  void after_context(Runner& runner) const override;
};

}  // namespace kvpress
