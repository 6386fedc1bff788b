#pragma once

#include <string_view>

namespace kvpress::detail::math {

/// Whether `given`, which has the value of `wanted`, also does what `question` asks: to expand, to factor, to reduce
/// a fraction, or to simplify or evaluate an expression and not just repeat it. All must be valid UTF-8.
bool has_asked_form(std::string_view question, std::string_view wanted, std::string_view given);

}  // namespace kvpress::detail::math
