#include <algorithm>
#include <kvpress/text/text_file.hpp>

#include "core/fail.hpp"
#include "core/files.hpp"
#include "text/unicode.hpp"

namespace kvpress {
namespace {

using namespace std::string_view_literals;

struct Encoding {
  size_t unit_bytes = 1;
  bool big_endian = false;
};

Encoding detect(std::string_view bytes) {
  if (bytes.starts_with("\xFF\xFE\0\0"sv)) return {4, false};
  if (bytes.starts_with("\0\0\xFE\xFF"sv)) return {4, true};
  if (bytes.starts_with("\xFF\xFE")) return {2, false};
  if (bytes.starts_with("\xFE\xFF")) return {2, true};
  // UTF-16 without a mark shows by its NULs, which lie on one side of the units.
  const std::string_view sample = bytes.substr(0, 4096);
  size_t even = 0;
  size_t odd = 0;
  for (size_t i = 0; i < sample.size(); ++i) (i % 2 == 0 ? even : odd) += sample[i] == '\0' ? 1 : 0;
  const bool wide =
      bytes.size() % 2 == 0 && std::max(even, odd) > std::max(sample.size() / 32, 4 * std::min(even, odd));
  return wide ? Encoding{2, even > odd} : Encoding{};
}

[[noreturn]] void refuse(std::string_view source, std::string_view text_before, std::string_view reason) {
  detail::fail("{}, line {}: {}", source, std::ranges::count(text_before, '\n') + 1, reason);
}

std::string transcode(std::string_view bytes, Encoding encoding, std::string_view source) {
  std::string text;
  const auto next_unit = [&] {
    if (bytes.size() < encoding.unit_bytes) refuse(source, text, "the text ends inside a character");
    char32_t unit = 0;
    for (size_t i = 0; i < encoding.unit_bytes; ++i) {
      unit = unit << 8 | static_cast<unsigned char>(bytes[encoding.big_endian ? i : encoding.unit_bytes - 1 - i]);
    }
    bytes.remove_prefix(encoding.unit_bytes);
    return unit;
  };
  while (!bytes.empty()) {
    char32_t code = next_unit();
    if (encoding.unit_bytes == 2 && code >> 10 == 0xD800 >> 10) {
      const char32_t low = next_unit();
      if (low >> 10 == 0xDC00 >> 10) code = 0x10000 + ((code & 0x3FF) << 10 | (low & 0x3FF));
    }
    if (code > 0x10FFFF || code >> 11 == 0xD800 >> 11) {
      refuse(source, text, fmt::format("invalid UTF-{}", 8 * encoding.unit_bytes));
    }
    detail::append_utf8(text, code);
  }
  return text;
}

}  // namespace

std::string decode_text(std::string_view bytes, std::string_view source) {
  const Encoding encoding = detect(bytes);
  std::string text = encoding.unit_bytes == 1 ? std::string(bytes) : transcode(bytes, encoding, source);
  if (text.starts_with("\xEF\xBB\xBF")) text.erase(0, 3);
  if (const size_t at = text.find('\0'); at != std::string::npos) {
    refuse(source, text.substr(0, at), "a NUL byte; this is not a text file");
  }
  if (const size_t at = detail::find_invalid_utf8(text); at != std::string::npos) {
    refuse(source, text.substr(0, at), "invalid UTF-8; save the file as UTF-8 or UTF-16");
  }
  return text;
}

std::string read_text_file(const std::filesystem::path& file) {
  return decode_text(detail::read_bytes(file, int64_t{4} << 30), file.string());
}

}  // namespace kvpress
