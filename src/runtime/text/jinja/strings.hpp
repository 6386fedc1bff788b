#pragma once

#include "text/jinja/context.hpp"

// Python's operations on strings, on UTF-8, each in linear time.
namespace kvpress::jinja {

/// Python counts four separators among the control characters too.
bool is_python_space(char32_t code);
/// The offset of `part` in bytes, or npos.
size_t find_text(std::string_view text, std::string_view part);
/// Where each character starts, and then the text's size.
std::vector<size_t> character_offsets(std::string_view text);
std::string reversed(std::string_view text);

std::string_view strip(Context& context, std::string_view text, const Value& characters, bool left, bool right);
/// At runs of white space if no `separator` is given.
Value::List split(Context& context, std::string_view text, const Value& separator, const Value& limit = {});
Value::List split_lines(Context& context, std::string_view text, bool keep_ends = false);
std::string join(Context& context, const Value::List& items, std::string_view separator);
std::string replace(Context& context, const Value& text, const Value& from, const Value& to, const Value& limit);

/// Upper case at the start and after each character for which `ends_word` holds, and lower case elsewhere.
std::string capitalize_words(std::string_view text, bool (*ends_word)(char32_t));

}  // namespace kvpress::jinja
