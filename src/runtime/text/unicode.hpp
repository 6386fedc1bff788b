#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace kvpress::detail {

constexpr std::string_view replacement_character = "\xEF\xBF\xBD";

struct Character {
  enum Status { valid, invalid, incomplete };
  Status status;
  char32_t code;
  size_t size;  ///< In bytes. If not valid: the longest start of a sequence, and at least 1.
};

/// `text` must not be empty.
Character first_character(std::string_view text);
/// The offset of the first byte that is not valid UTF-8, or npos.
size_t find_invalid_utf8(std::string_view text);
/// Those that start in `bytes`.
int64_t count_characters(std::string_view bytes);
void append_utf8(std::string& text, char32_t code);

bool is_space(char32_t code);
std::string_view trim_left(std::string_view text);
std::string_view trim_right(std::string_view text);
inline std::string_view trim(std::string_view text) { return trim_left(trim_right(text)); }

enum class NormalForm { nfc, nfkc };
/// For valid UTF-8, in O(n log n). Like the `tokenizers` package, it leaves characters newer than Unicode 9 alone.
std::string normalize_unicode(std::string_view text, NormalForm form);

std::string to_lower(std::string_view text);
std::string to_upper(std::string_view text);
/// For comparing: without case, with full-width forms made plain, accents as marks, and white space as single spaces.
std::string fold_text(std::string_view text);
/// In linear time, which std::string::find does not promise.
bool contains(std::string_view text, std::string_view part);
std::string replace_all(std::string_view text, std::string_view from, std::string_view to);

}  // namespace kvpress::detail
