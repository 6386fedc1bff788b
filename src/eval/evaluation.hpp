#pragma once

#include "eval/pages/report.hpp"
#include "eval/sweep.hpp"
#include "runs/driver.hpp"

namespace kvpress::detail {

/// Where the samples of an evaluation come from: a file of records, synthetic tasks, or a text to predict.
struct SampleSource {
  std::string data;
  std::string encoding;
  std::vector<std::string> tasks;
  int64_t context_tokens = 2048;          ///< Of each synthetic sample or window of text
  std::optional<int64_t> count;           ///< For each task, or the most to take from the data
  std::optional<int64_t> max_new_tokens;  ///< In place of each sample's own
  /// For a text, which may come from elsewhere than a file.
  std::function<std::string(const std::string& data, const std::string& encoding)> read_text;
};

struct Evaluation {
  RunSetup setup;
  SampleSource source;
  std::vector<SweepPoint> sweep;
  CompressOptions cache;  ///< Its seed also draws the synthetic samples.
  bool query_aware = false;
  int64_t batch_size = 8;  ///< Questions about one context that are answered together
  std::filesystem::path folder;
};

struct EvaluationResult {
  Report report;
  std::filesystem::path page;
  std::vector<std::string> warnings;  ///< What a reader of the results must know
};

/// Measures what the folder still lacks of the sweep, and writes the results and their report there.
EvaluationResult run_evaluation(const Evaluation& evaluation, const Registry& registry, const Driver& driver);

}  // namespace kvpress::detail
