#pragma once

#include "sweep/evaluator.hpp"
#include "sweep/report.hpp"
#include "sweep/sweep.hpp"

namespace kvpress::detail {

struct Evaluation {
  RunSetup setup;  ///< Each rank takes every world_size-th context.
  SampleSource source;
  std::vector<SweepPoint> sweep;
  std::vector<std::optional<CacheType>> cache_types;  ///< Each point of the sweep is tried once in each.
  EvaluationOptions options;
  std::filesystem::path folder;
};

/// Measures what the folder still lacks of the sweep, and writes the results and their report there. Of several
/// ranks, only one that finds the sweep complete when it ends does the latter.
std::optional<Report> run_evaluation(Evaluation evaluation, const Registry& registry, const Driver& driver);

}  // namespace kvpress::detail
