#pragma once

#include "report/results.hpp"
#include "report/table.hpp"
#include "sweep/manifest.hpp"

namespace kvpress::detail {

/// One variant on all the samples, in their order.
struct VariantResult : Result {
  explicit VariantResult(Variant own);

  Variant variant;
  double uncompressed_bytes = 0;  ///< The mean that the same tokens would take
  bool is_best = false;

  double shrink() const { return uncompressed_bytes / std::max(mean(&Outcome::cache_bytes), 1.0); }
  double tokens_per_second() const { return mean(&Outcome::decode_steps) / mean(&Outcome::decode_seconds); }
};

/// Marks the best trade-offs: those that score above chance, and are clearly better than every other that is about as
/// small or smaller. docs/evaluation.md has the rule.
void mark_best(std::span<VariantResult> results);

struct Report {
  std::string lines;         ///< Of results.jsonl
  ResultTable table;         ///< The uncompressed model's row first, then each variant's
  ResultTable change_table;  ///< The same rows, with what tells a change from noise
  std::filesystem::path page;
  std::vector<std::string> warnings;  ///< What a reader of the results must know
};

/// Writes results.jsonl, the page and its charts. The first of `results` is the uncompressed model's. `settings` are
/// those that all share, and `machine` is shown with them.
Report write_report(const std::filesystem::path& folder, std::span<const VariantResult> results,
                    const OrderedJson& settings, const OrderedJson& machine);

}  // namespace kvpress::detail
