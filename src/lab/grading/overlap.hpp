#pragma once

#include <span>
#include <string>
#include <string_view>

namespace kvpress::detail {

/// The two measures of SQuAD (https://arxiv.org/abs/1606.05250), each from 0 to 1.
struct Overlap {
  double exact_match = 0;
  double f1 = 0;  ///< The harmonic mean of the precision and the recall of the answer's words
};

/// Each measure's best over `references`, which are alternatives. Case, punctuation and the English articles do not
/// count. In scripts without spaces, each character is a word.
Overlap overlap_with(std::span<const std::string> references, std::string_view answer);

}  // namespace kvpress::detail
