#pragma once

#include "grading/conclusion.hpp"

namespace kvpress::detail {

/// With the numbers in words that may be the reply's answer in digits, and "5 squared" or "5 plus 2" as formulas.
/// Those that only go with an answer in digits, as in "One pen costs $3", stay words. All must be valid UTF-8.
std::string with_values_in_symbols(std::string_view reply, std::string_view question, const ValueKind& kind);

}  // namespace kvpress::detail
