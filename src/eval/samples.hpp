#pragma once

#include <kvpress/pipeline/pipeline.hpp>

#include "data/references.hpp"

namespace kvpress::detail {

/// A question about a context, or else a stretch of text to predict.
struct Sample {
  std::string place;
  std::string task;
  std::string context;
  std::string question;
  std::string answer_prefix;
  std::vector<std::string> answers;
  int64_t max_new_tokens = 64;
  Matching matching;
  std::string warning;  ///< Why its score may mislead. Empty if there is no doubt; many samples may have the same.

  std::vector<TokenId> text_before;  ///< For perplexity, without any template.
  std::vector<TokenId> text_after;

  bool is_text() const { return !text_after.empty(); }
  /// From 0 to 1.
  double score(std::string_view reply) const;
};

/// Records with context, question, answer_prefix, answer, task and max_new_tokens, or those of RULER or LongBench.
/// `encoding` is as for read_text_file().
std::vector<Sample> read_samples(const std::filesystem::path& file, const std::string& encoding = "");

/// Up to `count` windows of `text` that do not overlap; a short text gives one shorter window.
std::vector<Sample> text_samples(const Pipeline& pipeline, std::string_view text, int64_t context_tokens,
                                 int64_t predicted_tokens, int64_t count);

/// Throws for an unknown task.
std::string task_name(std::string_view typed);

/// Synthetic samples in the manner of RULER (https://arxiv.org/abs/2404.06654), of about `context_tokens` each.
std::vector<Sample> generate_samples(const Pipeline& pipeline, const std::string& task, int64_t context_tokens,
                                     int64_t count, uint64_t seed);

}  // namespace kvpress::detail
