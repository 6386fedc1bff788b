#pragma once

#include <string>
#include <string_view>

namespace kvpress::detail {

/// With English numbers such as "forty-five", "two and a half" or "three quarters" in digits. Words that only point
/// at things, as in "each one" or "the two friends", stay. `text` must be valid UTF-8.
std::string with_digits(std::string_view text);

}  // namespace kvpress::detail
