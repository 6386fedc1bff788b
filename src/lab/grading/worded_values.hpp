#pragma once

#include <functional>

#include "grading/conclusion.hpp"

namespace kvpress::detail {

/// With English numbers such as "forty-five", "two and a half" or "three quarters" in digits. Words that only point
/// at things, as in "each one" or "the two friends", stay. `text` must be valid UTF-8.
/// `counts`, if given, chooses among the numbers, which point into `text`.
std::string with_digits(std::string_view text, const std::function<bool(std::string_view)>& counts = {});

/// With the numbers in words that may be the reply's answer in digits, and "5 squared" or "5 plus 2" as formulas.
/// Those that only go with an answer in digits, as in "One pen costs $3", stay words. All must be valid UTF-8.
std::string with_values_in_symbols(std::string_view reply, std::string_view question, const ValueKind& kind);

}  // namespace kvpress::detail
