#pragma once

#include <functional>
#include <string>
#include <string_view>

namespace kvpress::detail {

/// With English numbers such as "forty-five", "two and a half" or "three quarters" in digits. Words that only point
/// at things, as in "each one" or "the two friends", stay. `text` must be valid UTF-8.
/// `counts`, if given, chooses among the numbers, which point into `text`.
std::string with_digits(std::string_view text, const std::function<bool(std::string_view)>& counts = {});

}  // namespace kvpress::detail
