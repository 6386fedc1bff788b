#include "text/jinja/strings.hpp"

#include <algorithm>
#include <cstring>

#include "text/jinja/format.hpp"
#include "text/unicode.hpp"

namespace kvpress::jinja {
namespace {

using detail::first_character;

/// The offset of the first character for which `wanted` holds, or the text's size.
size_t find_character(std::string_view text, const auto& wanted) {
  size_t offset = 0;
  while (offset < text.size()) {
    const detail::Character character = first_character(text.substr(offset));
    if (wanted(character.code)) break;
    offset += character.size;
  }
  return offset;
}

std::string_view last_character(std::string_view text) {
  size_t start = text.size() - 1;
  while (start > 0 && (text[start] & 0xC0) == 0x80) --start;
  return text.substr(start);
}

bool is_line_break(char32_t code) {
  return (code >= '\n' && code <= '\r') || (code >= 0x1C && code <= 0x1E) || code == 0x85 || code == 0x2028 ||
         code == 0x2029;
}

}  // namespace

bool is_python_space(char32_t code) { return detail::is_space(code) || (code >= 0x1C && code <= 0x1F); }

size_t find_text(std::string_view text, std::string_view part) {
  if (part.empty()) return 0;
  // Unlike std::string::find, memmem is never quadratic.
  const void* const found = text.empty() ? nullptr : memmem(text.data(), text.size(), part.data(), part.size());
  return found == nullptr ? text.npos : static_cast<size_t>(static_cast<const char*>(found) - text.data());
}

std::vector<size_t> character_offsets(std::string_view text) {
  std::vector<size_t> offsets{0};
  while (offsets.back() < text.size()) {
    offsets.push_back(offsets.back() + first_character(text.substr(offsets.back())).size);
  }
  return offsets;
}

std::string reversed(std::string_view text) {
  std::string result;
  for (; !text.empty(); text.remove_suffix(last_character(text).size())) result += last_character(text);
  return result;
}

std::string_view strip(Context& context, std::string_view text, const Value& characters, bool left, bool right) {
  const auto strips = [&](std::string_view character) {
    if (!characters.is_given()) return is_python_space(first_character(character).code);
    context.charge(std::ssize(characters.text()));
    return find_text(characters.text(), character) != text.npos;
  };
  while (left && !text.empty() && strips(text.substr(0, first_character(text).size))) {
    text.remove_prefix(first_character(text).size);
  }
  while (right && !text.empty() && strips(last_character(text))) text.remove_suffix(last_character(text).size());
  return text;
}

Value::List split(Context& context, std::string_view text, const Value& separator, const Value& limit) {
  const bool on_spaces = !separator.is_given();
  if (!on_spaces && separator.text().empty()) detail::fail("split() got an empty separator");
  Value::List parts;
  while (true) {
    if (on_spaces) text = strip(context, text, {}, true, false);
    if (on_spaces && text.empty()) return parts;
    context.charge(item_cost);
    size_t end = on_spaces ? find_character(text, is_python_space) : find_text(text, separator.text());
    if (limit.is_given() && std::ssize(parts) == limit.integer()) end = text.npos;
    parts.emplace_back(std::string(text.substr(0, end)));
    if (end == text.npos) return parts;
    text.remove_prefix(end + (on_spaces ? 0 : separator.text().size()));
  }
}

Value::List split_lines(Context& context, std::string_view text, bool keep_ends) {
  Value::List lines;
  while (!text.empty()) {
    context.charge(item_cost);
    const size_t end = find_character(text, is_line_break);
    size_t next = end;
    if (end < text.size()) next += text.substr(end, 2) == "\r\n" ? 2 : first_character(text.substr(end)).size;
    lines.emplace_back(std::string(text.substr(0, keep_ends ? next : end)));
    text.remove_prefix(next);
  }
  return lines;
}

std::string join(Context& context, const Value::List& items, std::string_view separator) {
  std::string text;
  for (const Value& item : items) {
    context.charge(item.weight() + std::ssize(separator));
    if (&item != items.data()) text += separator;
    text += to_text(item);
  }
  return text;
}

std::string replace(Context& context, const Value& text, const Value& from, const Value& to, const Value& limit) {
  if (from.text().empty()) detail::fail("replacing an empty string is not supported");
  return join(context, split(context, text.text(), from, limit), to.text());
}

std::string capitalize_words(std::string_view text, bool (*ends_word)(char32_t)) {
  std::string result;
  for (bool at_start = true; !text.empty();) {
    const detail::Character character = first_character(text);
    const std::string_view bytes = text.substr(0, character.size);
    result += at_start ? detail::to_upper(bytes) : detail::to_lower(bytes);
    at_start = ends_word(character.code);
    text.remove_prefix(character.size);
  }
  return result;
}

}  // namespace kvpress::jinja
