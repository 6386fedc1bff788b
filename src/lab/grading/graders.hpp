#pragma once

#include <span>

#include "grading/reply.hpp"

// A grader for each kind of answer.
namespace kvpress::detail {

/// The capital letter that a response to a multiple-choice question picks. One that picks several has picked none.
Finding choice_in(const Reply& reply);

/// The number or formula that a reply gives as its answer. Where the problem asks for `one_value`, "5 or 7" outside a
/// box is no list, but two candidates.
Finding final_value(const Reply& reply, bool one_value);

/// The same for an answer in words, such as a name or "no solution".
Finding final_words(const Reply& reply);

namespace math {
/// `reference` is an answer, or a worked solution that has it in a box or after GSM8K's "####".
Comparison compare(std::string_view reference, const Reply& reply);
}  // namespace math

/// The columns of a MedCalc-Bench record that say what is right. All but the truth may be empty.
struct MedCalcTruth {
  std::string truth;
  std::string output_type;
  std::string lower_limit;
  std::string upper_limit;
};

/// The answer is a date, a gestational age, a number or words, as the truth is.
Comparison compare_medcalc(const MedCalcTruth& expected, const Reply& reply);

/// The two measures of SQuAD (https://arxiv.org/abs/1606.05250), each from 0 to 1.
struct Overlap {
  double exact_match = 0;
  double f1 = 0;  ///< The harmonic mean of the precision and the recall of the answer's words
};

/// Each measure's best over `references`, which are alternatives. Case, punctuation and the English articles do not
/// count. In scripts without spaces, each character is a word.
Overlap overlap_with(std::span<const std::string> references, std::string_view answer);

}  // namespace kvpress::detail
