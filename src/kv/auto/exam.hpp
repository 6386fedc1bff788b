#pragma once

#include <kvpress/press/rereading.hpp>

namespace kvpress::fitting {

/// Each quotes another stretch of `text`, and its answer is begun with the end of the quote, which makes even a small
/// model read on from there. A quote is short, and ends where the text branches most. In a dense text that is before a
/// value, which then has to be told from those of many like records.
std::vector<std::vector<TokenId>> exam_questions(const PromptInfo& prompt, std::span<const TokenId> text,
                                                 int64_t questions);

/// Questions that reach back into a context, with the answers that the uncompressed cache gives. The fit never sees
/// them, so they measure its loss.
class Exam {
 public:
  // In questions
  static constexpr int64_t short_length = 4;
  static constexpr int64_t full_length = 8;

  Exam(Runner& runner, TokenRange range, int64_t questions);

  /// False if the model gives no logits.
  bool can_measure() const { return !held_out_.empty(); }
  /// The mean over the questions of the KL divergence for each token of the answer.
  double loss_with(std::span<const Replacement> replacements) const;

 private:
  Runner* runner_;
  std::vector<Runner::Continuation> held_out_;
};

}  // namespace kvpress::fitting
