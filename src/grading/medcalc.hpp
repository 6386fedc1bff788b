#pragma once

#include "grading/reply.hpp"

namespace kvpress::detail {

/// The columns of a MedCalc-Bench record that say what is right. All but the truth may be empty.
struct MedCalcTruth {
  std::string truth;
  std::string output_type;
  std::string lower_limit;
  std::string upper_limit;
};

/// The part of the reply that is held against `truth`: a date, an age, a number or words.
std::string medcalc_answer(std::string_view truth, const Reply& reply);

bool medcalc_is_right(const MedCalcTruth& expected, const Reply& reply);

}  // namespace kvpress::detail
