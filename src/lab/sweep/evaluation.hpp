#pragma once

#include "store/driver.hpp"
#include "sweep/report.hpp"
#include "sweep/sample_source.hpp"
#include "sweep/sweep.hpp"

namespace kvpress::detail {

struct Evaluation {
  RunSetup setup;
  SampleSource source;
  std::vector<SweepPoint> sweep;
  std::vector<std::optional<CacheType>> cache_types{std::nullopt};  ///< Each point of the sweep is tried in each.
  /// But for its type. Its seed also draws the synthetic samples. Its `progress` is called for each layer of a prefill
  /// and each token of an answer, and may throw to end the run.
  CompressOptions cache;
  bool query_aware = false;
  bool keep_prompt = false;
  int64_t batch_size = 8;  ///< Questions about one context that are answered together
  std::filesystem::path folder;
  reasoning::Rank rank;  ///< Each takes every world_size-th context.
};

struct EvaluationResult {
  Report report;
  std::filesystem::path page;
  std::vector<std::string> warnings;  ///< What a reader of the results must know
};

/// Measures what the folder still lacks of the sweep, and writes the results and their report there. Of several
/// ranks, only one that finds the sweep complete when it ends does the latter.
std::optional<EvaluationResult> run_evaluation(const Evaluation& evaluation, const Registry& registry,
                                               const Driver& driver);

}  // namespace kvpress::detail
