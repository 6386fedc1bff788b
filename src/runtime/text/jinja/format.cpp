#include "text/jinja/format.hpp"

#include <fmt/ranges.h>
#include <utf8proc.h>

#include <algorithm>
#include <charconv>
#include <cmath>

#include "text/jinja/builtins.hpp"
#include "text/unicode.hpp"

namespace kvpress::jinja {
namespace {

using detail::fail;
using Flavor = Value::Flavor;

bool is_printable(char32_t code) {
  const utf8proc_category_t category = utf8proc_category(static_cast<utf8proc_int32_t>(code));
  return code == ' ' || (category != UTF8PROC_CATEGORY_CN && category < UTF8PROC_CATEGORY_ZS);
}

/// What keeps a control token in users' text from being one. It is no part of the text, so it is never spelled out.
constexpr char32_t token_break = 0xFDD0;

/// `escape` returns a character's spelling, or nothing to leave it as it is.
std::string quoted(std::string_view text, char quote, const auto& escape) {
  std::string result(1, quote);
  while (!text.empty()) {
    const detail::Character character = detail::first_character(text);
    if (const size_t place = std::string_view("\n\r\t").find(text[0]); place != text.npos) {
      result += {'\\', "nrt"[place]};
    } else if (text[0] == quote || text[0] == '\\') {
      result += {'\\', text[0]};
    } else {
      const std::string spelling = character.code == token_break ? "" : escape(character.code);
      result += spelling.empty() ? text.substr(0, character.size) : spelling;
    }
    text.remove_prefix(character.size);
  }
  return result + quote;
}

std::string repr(const Value& value) {
  if (!value.is_text()) return value.is_defined() ? to_text(value) : "Undefined";
  const std::string& text = value.text();
  const char quote = text.find('\'') != text.npos && text.find('"') == text.npos ? '"' : '\'';
  std::string literal = quoted(text, quote, [](char32_t code) { return is_printable(code) ? "" : escape_code(code); });
  return value.flavor() == Flavor::markup ? "Markup(" + literal + ")" : literal;
}

class JsonWriter {
 public:
  JsonWriter(Context& context, const Arguments& arguments) : context_(context) {
    const auto [ensure_ascii, indent, separators, sort_keys] =
        arguments.bind("ensure_ascii", "indent", "separators", "sort_keys");
    only_ascii_ = ensure_ascii.truth();
    sorted_ = sort_keys.truth();
    if (indent.is_given()) {
      indent_ = (indent.is_text() ? indent : apply_operator(context, "*", " ", indent)).text();
      comma_ = ",";
    }
    if (separators.is_given()) {
      if (separators.list().size() != 2) fail("tojson needs two separators");
      comma_ = separators.list()[0].text();
      colon_ = separators.list()[1].text();
    }
  }

  std::string take(const Value& value) {
    write(value, 0);
    return std::move(text_);
  }

 private:
  void add(std::string_view piece) {
    context_.charge(std::ssize(piece));
    text_ += piece;
  }

  void new_line(int level) {
    if (!indent_) return;
    add("\n");
    for (int i = 0; i < level; ++i) add(*indent_);
  }

  std::string scalar(const Value& value) const {
    if (value.is_none()) return "null";
    if (value.is_flag()) return value.truth() ? "true" : "false";
    if (value.is_digits() || (value.is_number() && std::isfinite(value.real()))) return to_text(value);
    if (!value.is_text()) value.refuse("something that JSON can hold");
    return quoted(value.text(), '"', [&](uint32_t code) -> std::string {
      if (code == '\b' || code == '\f') return code == '\b' ? "\\b" : "\\f";
      if (code >= ' ' && (code < 0x7F || !only_ascii_)) return "";
      if (code <= 0xFFFF) return fmt::format("\\u{:04x}", code);
      return fmt::format("\\u{:04x}\\u{:04x}", 0xD800 + ((code - 0x10000) >> 10), 0xDC00 + (code & 0x3FF));
    });
  }

  void write_members(std::string_view brackets, const Value::List& members, int level, const auto& write_member) {
    add(brackets.substr(0, 1));
    for (const Value& member : members) {
      if (&member != members.data()) add(comma_);
      new_line(level + 1);
      write_member(member);
    }
    if (!members.empty()) new_line(level);
    add(brackets.substr(1));
  }

  void write(const Value& value, int level) {
    if (value.is_map()) {
      Value::List keys = context_.items_of(value);
      if (sorted_) std::ranges::stable_sort(keys, is_less);
      write_members("{}", keys, level, [&](const Value& key) {
        add(key.is_text() ? scalar(key) : scalar(scalar(key)));
        add(colon_);
        write(*value.find(key), level + 1);
      });
    } else if (value.is_list() && value.flavor() != Flavor::range) {
      write_members("[]", value.list(), level, [&](const Value& item) { write(item, level + 1); });
    } else {
      add(scalar(value));
    }
  }

  Context& context_;
  std::string text_;
  bool only_ascii_ = false;
  bool sorted_ = false;
  std::optional<std::string> indent_;
  std::string comma_ = ", ";
  std::string colon_ = ": ";
};

std::string formatted(Context& context, const Value& value, std::string_view type) {
  context.charge(value.weight());
  if (type == "d") return fmt::to_string(value.integer());
  if (type == "r") return repr(value);
  if (!type.empty() && type != "s") fail("the format {:?} is not supported", type.substr(0, 20));
  return to_text(value);
}

/// The argument that `{field}` names. `next` counts the fields that name none.
const Value& argument_for(std::string_view field, const Arguments& arguments, size_t& next) {
  if (const auto found = arguments.named.find(field); found != arguments.named.end()) return found->second;
  size_t index = field.empty() ? next++ : SIZE_MAX;
  if (std::from_chars(field.begin(), field.end(), index).ptr != field.end() || index >= arguments.positional.size()) {
    fail("format() has no argument for {{{}}}", field.substr(0, 40));
  }
  return arguments.positional[index];
}

}  // namespace

std::string to_text(const Value& value) {
  if (value.is_text()) return value.text();
  if (!value.is_given()) return value.is_none() ? "None" : "";
  if (value.is_flag()) return value.truth() ? "True" : "False";
  if (value.is_integer()) return fmt::to_string(value.integer());
  if (value.is_digits()) return value.digits();
  if (value.is_real()) {
    const std::string digits = fmt::to_string(value.real());
    return digits.find_first_of(".en") == digits.npos ? digits + ".0" : digits;
  }
  std::vector<std::string> parts;
  if (value.is_map()) {
    for (const auto& [key, member] : value.entries()) parts.push_back(repr(key) + ": " + repr(member));
    return fmt::format("{{{}}}", fmt::join(parts, ", "));
  }
  if (!value.is_list() || value.flavor() == Flavor::range) value.refuse("something to print");
  for (const Value& item : value.list()) parts.push_back(repr(item));
  if (value.flavor() == Flavor::plain) return fmt::format("[{}]", fmt::join(parts, ", "));
  return fmt::format("({}{})", fmt::join(parts, ", "), parts.size() == 1 ? "," : "");
}

std::string escape_code(char32_t code) {
  const uint32_t number = code;
  if (number <= 0xFF) return fmt::format("\\x{:02x}", number);
  return number <= 0xFFFF ? fmt::format("\\u{:04x}", number) : fmt::format("\\U{:08x}", number);
}

Value escape_html(const Value& value) {
  if (value.flavor() == Flavor::markup) return value;
  static constexpr std::array<std::pair<const char*, const char*>, 5> entities{
      {{"&", "&amp;"}, {"<", "&lt;"}, {">", "&gt;"}, {"'", "&#39;"}, {"\"", "&#34;"}}};
  std::string text = to_text(value);
  for (const auto& [character, entity] : entities) text = detail::replace_all(text, character, entity);
  return {std::move(text), Flavor::markup};
}

std::string to_json(Context& context, const Value& value, const Arguments& arguments) {
  return JsonWriter(context, arguments).take(value);
}

std::string format_percent(Context& context, std::string_view pattern, const Value::List& values) {
  std::string result;
  size_t next = 0;
  for (size_t mark = 0; (mark = pattern.find('%')) != pattern.npos; pattern.remove_prefix(mark + 2)) {
    const std::string_view type = pattern.substr(mark + 1, 1);
    if (type.empty() || (type != "%" && next == values.size())) fail("a format has more fields than values");
    result += pattern.substr(0, mark);
    result += type == "%" ? "%" : formatted(context, values[next++], type);
  }
  if (next < values.size()) fail("a format has fewer fields than values");
  return result.append(pattern);
}

std::string format_braces(Context& context, std::string_view pattern, const Arguments& arguments) {
  std::string result;
  size_t next = 0;
  for (size_t mark = 0; (mark = pattern.find_first_of("{}")) != pattern.npos;) {
    result += pattern.substr(0, mark);
    pattern.remove_prefix(mark);
    if (pattern.starts_with("{{") || pattern.starts_with("}}")) {
      result += pattern[0];
      pattern.remove_prefix(2);
      continue;
    }
    const size_t close = pattern.find('}');
    if (close == 0 || close == pattern.npos) fail("a format has a single brace");
    const std::string_view field = pattern.substr(1, close - 1);
    const size_t colon = field.find(':');
    result += formatted(context, argument_for(field.substr(0, colon), arguments, next),
                        colon == field.npos ? "" : field.substr(colon + 1));
    pattern.remove_prefix(close + 1);
  }
  return result.append(pattern);
}

}  // namespace kvpress::jinja
