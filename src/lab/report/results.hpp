#pragma once

#include <algorithm>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "grading/intervals.hpp"

// What every experiment comes to: each method has a Result, which has an Outcome for each Item.
namespace kvpress::detail {

/// A question, a problem or a window of text, as statistics and readers see it. All its strings are text.
struct Item {
  using Key = std::tuple<int64_t, std::string_view, std::string_view>;

  int64_t index = 0;
  std::string title;
  std::string question;
  std::string trace;  ///< What a teacher wrote for the students, if any
  std::string reference;
  size_t cluster = 0;    ///< See Clusters.
  double chance = 0;     ///< What a guess would score
  bool is_text = false;  ///< It is predicted, and its score is the mean log-probability of its tokens.

  /// Outcomes of different methods are compared where this is equal.
  Key key() const { return {index, question, trace}; }
};

/// How one method did on one item. What an experiment does not measure stays 0.
struct Outcome {
  std::shared_ptr<const Item> item;
  std::string text;
  std::optional<bool> hit_token_limit;
  /// What the uncompressed model replied in the same run, if that is not its stored reply
  std::optional<std::string> uncompressed_text;
  bool is_skipped = false;     ///< The item did not fit the model.
  bool is_unverified = false;  ///< It was stored without all its digests.

  bool is_graded = true;  ///< False without a reference or a grader
  double score = 0;
  std::string extracted;          ///< What the grader took for the answer, if it does not read all of the text
  bool is_undecided = false;      ///< The reply leaves open which answer it gives, and scores 0.
  bool cut_off_thinking = false;  ///< The reply ended before its thinking did, so it has no answer.
  double exact_match = 0;
  double f1 = 0;
  double same_answer = 0;  ///< 1 if it is the uncompressed model's

  double kl = 0;                      ///< KL(uncompressed ‖ compressed), averaged over the uncompressed model's answer
  std::optional<double> expected_kl;  ///< The mean of what `auto` expected for the parts of the context
  int64_t context_tokens = 0;
  int64_t cache_bytes = 0;
  double kept_per_head = 0;
  double measured_ratio = 0;
  double compress_seconds = 0;
  int64_t decode_steps = 0;  ///< Of the one answer about this context that was timed
  double decode_seconds = 0;

  bool is_right() const { return is_graded && score == 1; }
};

/// A difference from another method, over the graded items that both have.
struct Difference {
  size_t pairs = 0;
  Interval interval;
};

/// One method's outcomes, and their summary.
struct Result {
  std::string title;  ///< The method in a few words
  std::vector<Outcome> outcomes;

  bool is_text() const { return outcomes.front().item->is_text; }
  int64_t count(const auto& holds) const { return std::ranges::count_if(outcomes, holds); }
  bool all_have(const auto& measure) const {
    return std::ranges::all_of(outcomes, [&](const Outcome& outcome) { return (outcome.*measure).has_value(); });
  }
  int64_t hit_token_limit() const;
  /// Over the outcomes that were not skipped.
  double mean(const auto& measure) const {
    double sum = 0;
    for (const Outcome& outcome : outcomes) sum += outcome.is_skipped ? 0 : double(std::invoke(measure, outcome));
    return sum / static_cast<double>(std::max<int64_t>(std::ssize(outcomes) - count(&Outcome::is_skipped), 1));
  }

  /// Over the graded outcomes. For text it is the geometric mean of the tokens' probabilities, so that higher is better
  /// everywhere.
  Interval score() const;
  Difference score_change(const Result& baseline) const;
  /// How many of the items that `baseline` has right it does not.
  int64_t turned_wrong(const Result& baseline) const;
  Interval kl() const;
  /// By its score, or where the scores do not tell them apart, by KL.
  bool is_clearly_better(const Result& other) const;
};

}  // namespace kvpress::detail
