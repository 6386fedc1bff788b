#pragma once

#include <kvpress/session/session.hpp>

#include "press/traits.hpp"

// Working out bytes ahead of time, from the lengths and the press's budget.
namespace kvpress::detail {

/// What a session is about to be fed, in tokens.
struct Workload {
  /// A shorter span or chunk is not sure to shrink as Schedule::shrink says.
  static constexpr int64_t least_shrinking_tokens = 256;

  int64_t protected_tokens = 0;
  int64_t context_tokens = 0;  ///< For the press
  int64_t longest_span = 0;    ///< Of either kind
  int64_t chunk = 0;
  int64_t question_tokens = 0;
  int64_t new_tokens = 0;
  bool protects_prompt = false;
  int64_t short_span_tokens = 0;  ///< Of `context_tokens`

  void add_span(int64_t tokens, bool is_protected) {
    (is_protected ? protected_tokens : context_tokens) += tokens;
    longest_span = std::max(longest_span, tokens);
    if (!is_protected && tokens < least_shrinking_tokens) short_span_tokens += tokens;
  }
};

/// The most that a cache takes during some work.
struct ExpectedPeak {
  int64_t resting_bytes = 0;  ///< Of the sealed parts that stay as they are.
  int64_t new_bytes = 0;      ///< Of the tails, and of the parts that they become.
  int64_t copied_bytes = 0;   ///< Of `resting_bytes`, those that may stop being shared, by a join or by turning keys.
  int64_t reach = 0;          ///< The positions that it takes up, if its keys are renumbered.

  int64_t bytes() const { return resting_bytes + new_bytes; }
};

/// It holds if the press keeps to its budget. One without a budget counts as keeping everything.
ExpectedPeak expected_peak(const Session& session, const Workload& work);
/// The same under a press with other `traits`.
ExpectedPeak expected_peak(const Session& session, const PressTraits& traits, const Workload& work);

/// How many more tokens the session could ever take.
int64_t most_further_tokens(const Session& session);

/// Makes `work` fit the session's cache limit, if it has one, and under a press that closes gaps the model's length:
/// first by chunks, and then by a smaller budget. Returns the chunk to use. Throws, and changes nothing, if the context
/// cannot fit.
int64_t fit_to_limits(Session& session, const Workload& work);

}  // namespace kvpress::detail
