#pragma once

#include <optional>
#include <string_view>

// All texts must be valid UTF-8. Beyond 2,000 bytes, an answer is only text.
namespace kvpress::detail::math {

/// Whether `given` is the same answer as `reference`, however each is written. Nothing equals a blank.
bool is_same_answer(std::string_view reference, std::string_view given);

/// Whether `given`, which has the value of `wanted`, also does what `question` asks: to expand, to factor, to reduce
/// a fraction, or to simplify or evaluate an expression and not just repeat it.
bool has_asked_form(std::string_view question, std::string_view wanted, std::string_view given);

/// Whether the text can be evaluated, as "2\pi" and "5 cm" can, and "3 + 4 +" cannot.
bool is_readable(std::string_view text);

/// The real number that an answer stands for, whatever its unit.
std::optional<double> real_value(std::string_view text);

}  // namespace kvpress::detail::math
