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

/// The answer is a date, a gestational age, a number or words, as the truth is.
Comparison compare_medcalc(const MedCalcTruth& expected, const Reply& reply);

}  // namespace kvpress::detail
