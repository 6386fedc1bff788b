#include "text/unicode.hpp"

#include <algorithm>

#include <unicode/uchar.h>
#include <utf8proc.h>

#include <array>
#include <cstring>
#include <vector>

namespace kvpress::detail {
namespace {

std::string map_characters(std::string_view text, utf8proc_int32_t (*map)(utf8proc_int32_t)) {
  std::string result;
  while (!text.empty()) {
    const Character character = first_character(text);
    append_utf8(result, map(static_cast<utf8proc_int32_t>(character.code)));
    text.remove_prefix(character.size);
  }
  return result;
}

using Codes = std::vector<utf8proc_int32_t>;

Codes decomposed(std::string_view text, utf8proc_option_t options) {
  Codes codes;
  std::array<utf8proc_int32_t, 32> parts{};  // The longest decomposition has 18.
  while (!text.empty()) {
    const Character character = first_character(text);
    text.remove_prefix(character.size);
    const auto count = utf8proc_decompose_char(static_cast<utf8proc_int32_t>(character.code), parts.data(),
                                               std::ssize(parts), options, nullptr);
    codes.insert(codes.end(), parts.begin(), parts.begin() + count);
  }
  return codes;
}

/// utf8proc would do this by swapping neighbours, which takes quadratic time.
void order_marks(Codes& codes) {
  const auto class_of = [](utf8proc_int32_t code) { return utf8proc_get_property(code)->combining_class; };
  for (auto run = codes.begin(); run != codes.end();) {
    const auto end = std::ranges::find(run, codes.end(), 0, class_of);
    if (end - run > 1) std::ranges::stable_sort(run, end, {}, class_of);
    run = end == codes.end() ? end : end + 1;
  }
}

void append_composed(std::string& result, std::string_view text, utf8proc_option_t options) {
  Codes codes = decomposed(text, options);
  order_marks(codes);
  codes.resize(utf8proc_normalize_utf32(codes.data(), std::ssize(codes), options));
  for (const utf8proc_int32_t code : codes) append_utf8(result, code);
}

bool is_in_unicode_9(char32_t code) {
  std::array<uint8_t, U_MAX_VERSION_LENGTH> age{};  // 0 if it is not assigned
  u_charAge(static_cast<UChar32>(code), age.data());
  return age[0] >= 1 && age[0] <= 9;
}

}  // namespace

// utf8proc_iterate cannot tell an incomplete sequence from an invalid one, which streaming needs.
Character first_character(std::string_view text) {
  const auto lead = static_cast<unsigned char>(text[0]);
  if (lead < 0x80) return {Character::valid, lead, 1};
  if (lead < 0xC2 || lead > 0xF4) return {Character::invalid, 0xFFFD, 1};
  const size_t size = lead < 0xE0 ? 2 : lead < 0xF0 ? 3 : 4;
  // The second byte's range rules out overlong forms, surrogates and codes beyond U+10FFFF.
  int lowest = lead == 0xE0 ? 0xA0 : lead == 0xF0 ? 0x90 : 0x80;
  int highest = lead == 0xED ? 0x9F : lead == 0xF4 ? 0x8F : 0xBF;
  char32_t code = lead & (0x7F >> size);
  for (size_t i = 1; i < size; ++i, lowest = 0x80, highest = 0xBF) {
    if (i == text.size()) return {Character::incomplete, 0xFFFD, i};
    const auto byte = static_cast<unsigned char>(text[i]);
    if (byte < lowest || byte > highest) return {Character::invalid, 0xFFFD, i};
    code = code << 6 | (byte & 0x3F);
  }
  return {Character::valid, code, size};
}

size_t find_invalid_utf8(std::string_view text) {
  for (size_t offset = 0; offset < text.size();) {
    const Character character = first_character(text.substr(offset));
    if (character.status != Character::valid) return offset;
    offset += character.size;
  }
  return std::string_view::npos;
}

int64_t count_characters(std::string_view bytes) {
  return std::ranges::count_if(bytes, [](char byte) { return (byte & 0xC0) != 0x80; });
}

void append_utf8(std::string& text, char32_t code) {
  std::array<utf8proc_uint8_t, 4> bytes{};
  text.append(bytes.begin(), bytes.begin() + utf8proc_encode_char(static_cast<utf8proc_int32_t>(code), bytes.data()));
}

bool is_space(char32_t code) {
  if (code < 0x80) return code == ' ' || (code >= '\t' && code <= '\r');
  const utf8proc_category_t category = utf8proc_category(static_cast<utf8proc_int32_t>(code));
  return code == 0x85 || (category >= UTF8PROC_CATEGORY_ZS && category <= UTF8PROC_CATEGORY_ZP);
}

std::string_view trim_left(std::string_view text) {
  while (!text.empty() && is_space(first_character(text).code)) text.remove_prefix(first_character(text).size);
  return text;
}

std::string_view trim_right(std::string_view text) {
  while (!text.empty()) {
    size_t start = text.size() - 1;
    while (start > 0 && (text[start] & 0xC0) == 0x80) --start;
    if (!is_space(first_character(text.substr(start)).code)) break;
    text = text.substr(0, start);
  }
  return text;
}

std::string normalize_unicode(std::string_view text, NormalForm form) {
  const auto options = static_cast<utf8proc_option_t>(UTF8PROC_STABLE | UTF8PROC_COMPOSE |
                                                      (form == NormalForm::nfkc ? UTF8PROC_COMPAT : 0));
  std::string result;
  size_t done = 0;
  for (size_t offset = 0; offset < text.size();) {
    const Character character = first_character(text.substr(offset));
    if (!is_in_unicode_9(character.code)) {
      append_composed(result, text.substr(done, offset - done), options);
      result += text.substr(offset, character.size);
      done = offset + character.size;
    }
    offset += character.size;
  }
  append_composed(result, text.substr(done), options);
  return result;
}

std::string to_lower(std::string_view text) { return map_characters(text, utf8proc_tolower); }
std::string to_upper(std::string_view text) { return map_characters(text, utf8proc_toupper); }

std::string fold_text(std::string_view text) {
  constexpr auto options =
      static_cast<utf8proc_option_t>(UTF8PROC_DECOMPOSE | UTF8PROC_COMPAT | UTF8PROC_CASEFOLD | UTF8PROC_IGNORE);
  std::string result;
  for (const utf8proc_int32_t part : decomposed(trim(text), options)) {
    if (!is_space(part)) {
      append_utf8(result, part);
    } else if (!result.ends_with(' ')) {
      result += ' ';
    }
  }
  return result;
}

bool contains(std::string_view text, std::string_view part) {
  return part.empty() || (!text.empty() && ::memmem(text.data(), text.size(), part.data(), part.size()) != nullptr);
}

std::string replace_all(std::string_view text, std::string_view from, std::string_view to) {
  std::string result;
  for (size_t found = 0; !from.empty() && (found = text.find(from)) != text.npos;) {
    result.append(text.substr(0, found)).append(to);
    text.remove_prefix(found + from.size());
  }
  return result.append(text);
}

}  // namespace kvpress::detail
