#include "text/display.hpp"

#include <fmt/format.h>

#include "text/unicode.hpp"

namespace kvpress::detail {

std::string printable(std::string_view text, bool one_line) {
  std::string result;
  while (!text.empty()) {
    const Character character = first_character(text);
    const char32_t code = character.code;
    if (code == '\n' || code == '\t' || code == '\r') {
      result += one_line ? " " : code == '\r' ? "" : text.substr(0, 1);
    } else {
      append_utf8(result, code < 0x20 || (code >= 0x7F && code < 0xA0) ? 0xFFFD : code);
    }
    text.remove_prefix(character.size);
  }
  return result;
}

std::string format_bytes(int64_t bytes) {
  const auto size = static_cast<double>(bytes);
  return bytes < 1 << 20 ? fmt::format("{:.1f} KiB", size / 0x1p10) : fmt::format("{:.1f} MiB", size / 0x1p20);
}

}  // namespace kvpress::detail
