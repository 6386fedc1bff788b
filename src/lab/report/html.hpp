#pragma once

#include <string>
#include <string_view>

namespace kvpress::detail {

/// Safe as an element's text and inside a quoted attribute.
std::string escape_html(std::string_view text);

/// Of a longer text, the start and the end, which have about `bytes` together.
std::string abridged(std::string_view text, size_t bytes);

/// A self-contained page that may load and run nothing. `body` is HTML; `title` is text.
std::string html_page(std::string_view title, std::string_view body);

}  // namespace kvpress::detail
