#pragma once

#include <cstdint>
#include <string>
#include <string_view>

// Text as people get to see it, in a terminal or on a page.
namespace kvpress::detail {

/// Text from users or models, without the control characters that a terminal would obey.
std::string printable(std::string_view text, bool one_line = false);

std::string format_bytes(int64_t bytes);

}  // namespace kvpress::detail
