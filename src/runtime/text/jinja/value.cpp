#include "text/jinja/value.hpp"

#include <algorithm>
#include <map>

#include "core/fail.hpp"
#include "text/unicode.hpp"

namespace kvpress::jinja {
namespace {

using detail::fail;

/// The same text for keys that are equal, such as 1, 1.0 and true.
std::string key_identity(const Value& key) {
  if (key.is_text()) return '"' + key.text();
  if (key.is_number()) return key.is_real() ? fmt::to_string(key.real()) : fmt::to_string(key.integer());
  if (key.is_given()) key.refuse("a string or a number as a key");
  return key.is_none() ? "none" : "undefined";
}

}  // namespace

struct Value::Sequence {
  List items;
  mutable bool was_read = false;  ///< Only for generators, which belong to one rendering.
};

struct Value::Mapping {
  Entries entries;
  std::map<std::string, size_t> places;
};

Value::Value(std::string text, Flavor flavor)
    : data_(std::make_shared<const std::string>(std::move(text))), flavor_(flavor) {}

Value::Value(List items, Flavor flavor) : flavor_(flavor) {
  for (const Value& item : items) account_for(item);
  data_ = std::make_shared<const Sequence>(Sequence{std::move(items)});
}

Value::Value(const Entries& entries) {
  Mapping result;
  for (const auto& [key, value] : entries) {
    account_for(key);
    account_for(value);
    const auto [place, is_new] = result.places.emplace(key_identity(key), result.entries.size());
    if (is_new) result.entries.emplace_back(key, Value());
    result.entries[place->second].second = value;
  }
  data_ = std::make_shared<const Mapping>(std::move(result));
}

void Value::require_storable() const {
  if (is_object()) fail("a namespace, a loop or a function cannot be stored in another value");
}

void Value::account_for(const Value& member) {
  member.require_storable();
  depth_ = std::max(depth_, member.depth_ + 1);
  members_weight_ += member.weight();
  if (depth_ > max_depth) fail("a value is nested deeper than {} levels", max_depth);
  if (members_weight_ > int64_t{1} << 40) fail("a value is too large");
}

void Value::refuse(std::string_view expected) const {
  const auto description = [&] {
    if (!is_given()) return is_none() ? "none" : "an undefined value";
    if (is_number()) return is_flag() ? "a boolean" : "a number";
    if (is_text()) return "a string";
    if (is_map()) return "a mapping";
    if (is_sequence()) return flavor_ == Flavor::plain || flavor_ == Flavor::tuple ? "a list" : "an iterator";
    return "a namespace, a loop or a function";
  };
  fail("expected {}, but got {}", expected, description());
}

int64_t Value::integer() const {
  if (!is_integer()) refuse("a whole number");
  return is_flag() ? static_cast<int64_t>(std::get<bool>(data_)) : std::get<int64_t>(data_);
}

double Value::real() const {
  if (!is_number()) refuse("a number");
  if (is_digits()) return std::strtod(digits().c_str(), nullptr);
  return is_real() ? std::get<double>(data_) : static_cast<double>(integer());
}

const std::string& Value::text() const {
  if (!is_text()) refuse("a string");
  return *std::get<std::shared_ptr<const std::string>>(data_);
}

const Value::List& Value::list() const {
  if (!is_list()) refuse("a list");
  return sequence().items;
}

const Value::Mapping& Value::mapping() const {
  if (!is_map()) refuse("a mapping");
  return *std::get<std::shared_ptr<const Mapping>>(data_);
}

const Value::Entries& Value::entries() const { return mapping().entries; }

Object& Value::object() const {
  if (!is_object()) refuse("a namespace or a function");
  return *std::get<std::shared_ptr<Object>>(data_);
}

Value::List Value::items() const {
  if (flavor_ == Flavor::generator) {
    // Jinja would go on wherever the first reading stopped.
    if (sequence().was_read) fail("the result of a filter is read twice, which is not supported; add `| list` to it");
    sequence().was_read = true;
  }
  if (is_sequence()) return sequence().items;
  List result;
  if (is_map()) {
    for (const auto& entry : entries()) result.push_back(entry.first);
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
  if (is_text()) return detail::count_characters(text());
  if (is_sequence()) return std::ssize(sequence().items);
  if (is_map()) return std::ssize(entries());
  if (is_defined()) refuse("something to loop over");
  return 0;
}

const Value* Value::find(const Value& key) const {
  const auto found = mapping().places.find(key_identity(key));
  return found == mapping().places.end() ? nullptr : &entries()[found->second].second;
}

int64_t Value::weight() const {
  if (is_digits()) return 16 + std::ssize(digits());
  return 16 + (is_text() ? std::ssize(text()) : members_weight_);
}

bool Value::truth() const {
  if (is_number()) return real() != 0;
  if (is_text()) return !text().empty();
  if (is_object() || flavor_ == Flavor::generator) return true;
  return is_given() && length() > 0;
}

bool Value::operator==(const Value& other) const {
  if (is_integer() && other.is_integer()) return integer() == other.integer();
  if (is_number() && other.is_number()) return real() == other.real();
  if (data_.index() != other.data_.index()) return false;
  if (is_text()) return text() == other.text();
  if (is_object()) return &object() == &other.object();
  if (is_sequence()) {
    if (flavor_ != other.flavor_) return false;
    return flavor_ == Flavor::generator ? &sequence() == &other.sequence() : list() == other.list();
  }
  if (!is_map()) return true;
  return length() == other.length() && std::ranges::all_of(entries(), [&](const auto& entry) {
           const Value* const value = other.find(entry.first);
           return value != nullptr && *value == entry.second;
         });
}

}  // namespace kvpress::jinja
