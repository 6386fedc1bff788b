#include "text/jinja/value.hpp"

#include <fmt/ranges.h>

#include <algorithm>

#include "core/fail.hpp"
#include "core/json.hpp"
#include "text/unicode.hpp"

namespace kvpress::jinja {

using detail::fail;

Value::Value(List items) {
  for (const Value& item : items) account_for(item);
  data_ = std::make_shared<const List>(std::move(items));
}

Value::Value(Map entries) {
  for (const auto& [key, value] : entries) {
    account_for(value);
    members_weight_ += std::ssize(key);
  }
  data_ = std::make_shared<Map>(std::move(entries));
}

Value Value::make_namespace(Map entries) {
  Value result(std::move(entries));
  result.is_namespace_ = true;
  return result;
}

void Value::account_for(const Value& member) {
  // Namespaces are the only values that change, so keeping them out of others rules out cycles.
  if (member.is_namespace_) fail("a namespace cannot be stored in another value");
  depth_ = std::max(depth_, member.depth_ + 1);
  members_weight_ += member.weight();
  if (depth_ > max_depth) fail("a value is nested deeper than {} levels", max_depth);
  if (members_weight_ > int64_t{1} << 40) fail("a value is too large");
}

void Value::refuse(std::string_view expected) const {
  fail("expected {}, but got {}", expected,
       !is_defined() ? "an undefined value"
       : is_text()   ? "a string"
       : is_list()   ? "a list"
       : is_map()    ? "a mapping"
                     : str());
}

int64_t Value::integer() const {
  if (is_flag()) return std::get<bool>(data_) ? 1 : 0;
  if (!is_integer()) refuse("a number");
  return std::get<int64_t>(data_);
}

const std::string& Value::text() const {
  if (!is_text()) refuse("a string");
  return *std::get<std::shared_ptr<const std::string>>(data_);
}

const Value::Map& Value::map() const {
  if (!is_map()) refuse("a mapping");
  return *std::get<std::shared_ptr<Map>>(data_);
}

Value::List Value::items() const {
  if (is_list()) return list();
  List result;
  if (is_map()) {
    for (const auto& entry : map()) result.emplace_back(entry.first);
  } else if (is_text()) {
    for (std::string_view rest = text(); !rest.empty(); rest.remove_prefix(result.back().text().size())) {
      result.emplace_back(std::string(rest.substr(0, detail::first_character(rest).size)));
    }
  } else if (is_defined()) {
    refuse("something to loop over");
  }
  return result;
}

int64_t Value::length() const {
  if (is_text()) return std::ranges::count_if(text(), [](char byte) { return (byte & 0xC0) != 0x80; });
  return is_list() ? std::ssize(list()) : std::ssize(items());
}

int64_t Value::weight() const {
  int64_t total = 16 + (is_text() ? std::ssize(text()) : 0);
  if (!is_namespace_) return total + members_weight_;
  for (const auto& entry : map()) total += std::ssize(entry.first) + entry.second.weight();
  return total;
}

Value Value::at(const Value& key) const {
  if (!is_defined()) fail("cannot look up {:?} in an undefined value", key.is_text() ? key.text() : "an item");
  if (is_map() && key.is_text()) {
    const auto found = std::ranges::find(map(), key.text(), &Map::value_type::first);
    return found == map().end() ? Value() : found->second;
  }
  if (!key.is_integer() || !(is_list() || is_text())) return {};
  const int64_t index = key.integer() < 0 ? key.integer() + length() : key.integer();
  if (index < 0 || index >= length()) return {};
  return is_list() ? list()[index] : items()[index];
}

void Value::assign(const std::string& attribute, const Value& value) const {
  if (!is_namespace_) refuse("a namespace");
  Value().account_for(value);
  Map& entries = *std::get<std::shared_ptr<Map>>(data_);
  std::erase_if(entries, [&](const auto& entry) { return entry.first == attribute; });
  entries.emplace_back(attribute, value);
}

bool Value::truth() const {
  if (is_flag() || is_integer()) return integer() != 0;
  if (is_text()) return !text().empty();
  return is_namespace_ || (is_map() && !map().empty()) || (is_list() && !list().empty());
}

std::string Value::repr() const {
  if (!is_text()) return str();
  const bool double_quoted = text().find('\'') != std::string::npos && text().find('"') == std::string::npos;
  std::string body = detail::replace_all(detail::replace_all(text(), "\\", "\\\\"), "\n", "\\n");
  return double_quoted ? '"' + body + '"' : "'" + detail::replace_all(body, "'", "\\'") + "'";
}

std::string Value::str() const {
  if (is_text()) return text();
  if (is_flag()) return truth() ? "True" : "False";
  if (is_integer()) return std::to_string(integer());
  std::vector<std::string> parts;
  if (is_list()) {
    for (const Value& item : list()) parts.push_back(item.repr());
    return fmt::format("[{}]", fmt::join(parts, ", "));
  }
  if (!is_map()) return is_none() ? "None" : "";
  for (const auto& [key, value] : map()) parts.push_back(Value(key).repr() + ": " + value.repr());
  return fmt::format("{{{}}}", fmt::join(parts, ", "));
}

std::string Value::json(int64_t indent, int64_t level) const {
  if (is_text()) return detail::dump(text());
  if (is_flag()) return truth() ? "true" : "false";
  if (is_integer()) return str();
  if (is_none()) return "null";
  std::vector<std::string> parts;
  if (is_list()) {
    for (const Value& item : list()) parts.push_back(item.json(indent, level + 1));
  } else {
    for (const auto& [key, value] : map()) parts.push_back(detail::dump(key) + ": " + value.json(indent, level + 1));
  }
  const bool flat = indent < 0 || parts.empty();
  const auto line = [&](int64_t depth) { return flat ? "" : "\n" + std::string(depth * indent, ' '); };
  return fmt::format("{}{}{}{}{}", is_list() ? '[' : '{', line(level + 1),
                     fmt::join(parts, flat ? ", " : "," + line(level + 1)), line(level), is_list() ? ']' : '}');
}

bool Value::operator==(const Value& other) const {
  if ((is_flag() || is_integer()) && (other.is_flag() || other.is_integer())) return integer() == other.integer();
  if (data_.index() != other.data_.index()) return false;
  if (is_text()) return text() == other.text();
  if (is_list()) return list() == other.list();
  return !is_map() || std::ranges::is_permutation(map(), other.map());
}

}  // namespace kvpress::jinja
