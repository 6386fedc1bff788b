#pragma once

#include <kvpress/pipeline/pipeline.hpp>
#include <kvpress/reasoning/files.hpp>

#include "data/references.hpp"
#include "report/results.hpp"
#include "text/thinking.hpp"

namespace kvpress::detail {

/// A question about a context, a problem to reason about, or else a stretch of text to predict.
struct Sample {
  std::string place;
  std::string task;
  std::shared_ptr<const std::string> context = std::make_shared<std::string>();  ///< An article's questions share it.
  std::string question;
  std::string answer_prefix;
  std::vector<std::string> answers;
  std::vector<std::string> written_answers;  ///< A row's `answers` as they stand, which older folders have digested
  int64_t max_new_tokens = 64;
  Matching matching;
  std::optional<size_t> cluster;  ///< For the intervals, where `context` holds more than samples share
  PromptThinking thinking = PromptThinking::unmentioned;  ///< At the start of a reply

  /// Its prompt is the context, and the grader of its mode takes the place of `matching`.
  std::shared_ptr<const reasoning::Row> problem;

  std::vector<TokenId> text_before;  ///< For perplexity, without any template.
  std::vector<TokenId> text_after;

  bool is_text() const { return !text_after.empty(); }
  Item item(int64_t index) const;
  /// Grades what follows the thinking of the outcome's text. `uncompressed` is the reply that it is compared with.
  void grade(Outcome& outcome, std::string_view uncompressed) const;
};

/// Records with context, question, answer_prefix, answer, task and max_new_tokens, or those of RULER or LongBench.
std::vector<Sample> samples_of(std::vector<Record> records, const std::filesystem::path& file, bool resumes = false);
/// Throws if it has none.
std::vector<std::string> answers_of(const Record& record);
std::optional<int64_t> max_new_tokens_of(const Record& record);

/// Whether the records are the teacher's kind of problem, with no context to ask about.
bool are_problems(std::span<const Record> records);
/// Throws for a row that has no grader here, or no reference.
std::vector<Sample> problem_samples(std::vector<reasoning::Row> problems);

/// Up to `count` windows of `text` that do not overlap; a short text gives one shorter window.
std::vector<Sample> text_samples(const Pipeline& pipeline, std::string_view text, int64_t context_tokens,
                                 int64_t predicted_tokens, int64_t count);

}  // namespace kvpress::detail
