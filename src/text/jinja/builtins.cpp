#include "text/jinja/builtins.hpp"

#include <algorithm>
#include <array>
#include <ctime>

#include "text/unicode.hpp"

namespace kvpress::jinja {
namespace {

using detail::fail;
using List = Value::List;

constexpr int64_t item_cost = 64;
constexpr int64_t max_integer = int64_t{1} << 31;

bool given(const Value& value) { return value.is_defined() && !value.is_none(); }

List items_of(Context& context, const Value& value) {
  context.charge(item_cost * value.length());
  return value.items();
}

Value join(Context& context, const List& items, const std::string& separator) {
  context.charge(std::ssize(items) * std::ssize(separator));
  std::string text;
  for (size_t i = 0; i < items.size(); ++i) text += (i > 0 ? separator : "") + items[i].str();
  return text;
}

Value strip(const std::string& text, const Value& characters, bool left, bool right) {
  std::string_view rest = text;
  const auto strips = [&](std::string_view character) {
    if (given(characters)) return characters.text().find(character) != std::string::npos;
    const char32_t code = detail::first_character(character).code;
    return detail::is_space(code) || (code >= 0x1C && code <= 0x1F);  // Python counts these four separators too.
  };
  while (left && !rest.empty() && strips(rest.substr(0, detail::first_character(rest).size))) {
    rest.remove_prefix(detail::first_character(rest).size);
  }
  while (right && !rest.empty()) {
    size_t start = rest.size() - 1;
    while (start > 0 && (rest[start] & 0xC0) == 0x80) --start;
    if (!strips(rest.substr(start))) break;
    rest = rest.substr(0, start);
  }
  return std::string(rest);
}

Value split(Context& context, std::string_view text, const Value& separator, const Value& limit) {
  const bool on_spaces = !given(separator);
  if (!on_spaces && separator.text().empty()) fail("split() got an empty separator");
  List parts;
  while (!on_spaces || !(text = detail::trim_left(text)).empty()) {
    context.charge(item_cost);
    size_t end = on_spaces ? text.find_first_of(" \t\n\r\f\v") : text.find(separator.text());
    if (given(limit) && std::ssize(parts) == limit.integer()) end = text.npos;
    parts.emplace_back(std::string(text.substr(0, end)));
    if (end == text.npos) break;
    text.remove_prefix(end + (on_spaces ? 1 : separator.text().size()));
  }
  return parts;
}

Value pick(Context& context, const Value& input, const Arguments& arguments, bool by_attribute, bool wanted) {
  const size_t first = by_attribute ? 1 : 0;
  List kept;
  for (const Value& item : items_of(context, input)) {
    const Value subject = by_attribute ? item.at(arguments.get(0)) : item;
    const Value test = arguments.get(first);
    const bool passes =
        given(test) ? apply_test(context, test.text(), subject, arguments.get(first + 1)) : subject.truth();
    if (passes == wanted) kept.push_back(item);
  }
  return kept;
}

Value arithmetic(std::string_view symbol, int64_t a, int64_t b) {
  if (std::max(std::abs(a), std::abs(b)) > max_integer) fail("a number is too large");
  if (symbol == "+") return a + b;
  if (symbol == "-") return a - b;
  if (symbol == "*") return a * b;
  if (b == 0) fail("division by zero");
  const int64_t remainder = (a % b + b) % b;
  return symbol == "%" ? remainder : (a - remainder) / b;
}

bool contains(const Value& whole, const Value& part) {
  if (whole.is_text()) return whole.text().find(part.text()) != std::string::npos;
  return std::ranges::count(whole.items(), part) > 0;
}

Value current_time(const std::string& format) {
  const std::time_t now = std::time(nullptr);
  std::tm local{};
  localtime_r(&now, &local);
  std::array<char, 256> text{};
  return std::string(text.data(), std::strftime(text.data(), text.size(), format.c_str(), &local));
}

}  // namespace

Value Arguments::get(size_t index, std::string_view name) const {
  if (index < positional.size()) return positional[index];
  const auto found = std::ranges::find(named, name, &Value::Map::value_type::first);
  return found == named.end() ? Value() : found->second;
}

Value apply_filter(Context& context, std::string_view name, const Value& input, const Arguments& arguments) {
  if (name == "length" || name == "count") {
    context.charge(input.is_list() ? 0 : input.weight());
    return input.length();
  }
  context.charge(input.weight());
  if (name == "default" || name == "d") {
    return input.is_defined() && (input.truth() || !arguments.get(1, "boolean").truth()) ? input : arguments.get(0);
  }
  if (name == "trim") return call_method(context, "strip", input.str(), arguments);
  if (name == "upper" || name == "lower" || name == "capitalize" || name == "replace") {
    return call_method(context, name, input.str(), arguments);
  }
  if (name == "items") return input.is_defined() ? call_method(context, name, input, arguments) : List();
  if (name == "string") return input.str();
  if (name == "safe") return input;
  if (name == "list") return items_of(context, input);
  if (name == "first" || name == "last") return Value(items_of(context, input)).at(int64_t{name == "first" ? 0 : -1});
  if (name == "reverse") return slice(context, input, {}, {}, int64_t{-1});
  if (name == "join") return join(context, items_of(context, input), arguments.get(0, "d").str());
  if (name == "select" || name == "reject") return pick(context, input, arguments, false, name == "select");
  if (name == "selectattr" || name == "rejectattr") return pick(context, input, arguments, true, name == "selectattr");
  if (name == "map" && given(arguments.get(SIZE_MAX, "attribute"))) {
    List items = items_of(context, input);
    for (Value& item : items) item = item.at(arguments.get(SIZE_MAX, "attribute"));
    return items;
  }
  if (name != "tojson") fail("the filter {:?} is not supported", name);
  const Value indent = arguments.get(SIZE_MAX, "indent");
  return input.json(given(indent) ? std::clamp<int64_t>(indent.integer(), 0, 16) : -1);
}

bool apply_test(Context& context, std::string_view name, const Value& input, const Value& argument) {
  if (name == "defined" || name == "undefined") return input.is_defined() == (name == "defined");
  if (name == "true" || name == "false") return input.is_flag() && input.truth() == (name == "true");
  if (name == "none") return input.is_none();
  if (name == "boolean") return input.is_flag();
  if (name == "number" || name == "integer") return input.is_integer();
  if (name == "string") return input.is_text();
  if (name == "mapping") return input.is_map();
  if (name == "iterable" || name == "sequence") {
    return !input.is_defined() || input.is_text() || input.is_list() || input.is_map();
  }
  if (name == "odd" || name == "even") return (input.integer() % 2 == 0) == (name == "even");
  if (name == "equalto" || name == "eq" || name == "==") return apply_operator(context, "==", input, argument).truth();
  if (name == "ne" || name == "!=") return apply_operator(context, "!=", input, argument).truth();
  if (name == "in") return apply_operator(context, "in", input, argument).truth();
  fail("the test {:?} is not supported", name);
}

Value call_method(Context& context, std::string_view name, const Value& self, const Arguments& arguments) {
  const Value first = arguments.get(0, "sep");
  context.charge(self.weight() + first.weight());
  if (name == "get")
    return self.at(first).is_defined() ? self.at(first) : given(arguments.get(1)) ? arguments.get(1) : nullptr;
  if (name == "items" || name == "keys" || name == "values") {
    List result;
    for (const auto& [key, value] : self.map()) {
      result.push_back(name == "items" ? List{key, value} : name == "keys" ? key : value);
    }
    return result;
  }
  const std::string& text = self.text();
  if (name == "strip" || name == "lstrip" || name == "rstrip")
    return strip(text, first, name != "rstrip", name != "lstrip");
  if (name == "startswith" || name == "endswith") {
    return std::ranges::any_of(first.is_list() ? first.items() : List{first}, [&](const Value& part) {
      return name == "startswith" ? text.starts_with(part.text()) : text.ends_with(part.text());
    });
  }
  if (name == "split") return split(context, text, first, arguments.get(1, "maxsplit"));
  if (name == "join") return join(context, items_of(context, first), text);
  if (name == "replace") {
    const Value parts = split(context, text, first.text(), arguments.get(2, "count"));
    return join(context, parts.items(), arguments.get(1).text());
  }
  if (name == "upper") return detail::to_upper(text);
  if (name == "lower") return detail::to_lower(text);
  if (name != "capitalize") fail("the method {:?} is not supported", name);
  const size_t initial = text.empty() ? 0 : detail::first_character(text).size;
  return detail::to_upper(text.substr(0, initial)) + detail::to_lower(text.substr(initial));
}

Value call_function(Context& context, std::string_view name, const Arguments& arguments) {
  if (name == "namespace") return Value::make_namespace(arguments.named);
  if (name == "raise_exception") fail("the template refuses these messages: {:?}", arguments.get(0).text());
  if (name == "strftime_now") return current_time(arguments.get(0).text());
  if (name != "range") fail("the function {:?} is not supported", name);
  const size_t count = arguments.positional.size();
  const int64_t stop = arguments.get(count > 1 ? 1 : 0).integer();
  const int64_t step = count > 2 ? arguments.get(2).integer() : 1;
  if (step == 0) fail("range() got a step of 0");
  List numbers;
  for (int64_t i = count > 1 ? arguments.get(0).integer() : 0; step > 0 ? i < stop : i > stop;
       i = arithmetic("+", i, step).integer()) {
    context.charge(item_cost);
    numbers.emplace_back(i);
  }
  return numbers;
}

Value apply_operator(Context& context, std::string_view symbol, const Value& left, const Value& right) {
  if (symbol == "==" || symbol == "!=") {
    context.charge(std::min(left.weight(), right.weight()));
    return (left == right) == (symbol == "==");
  }
  context.charge(left.weight() + right.weight());
  if (symbol == "in" || symbol == "not in") return contains(right, left) == (symbol == "in");
  if (symbol == "~") return left.str() + right.str();
  if (symbol[0] == '<' || symbol[0] == '>') {
    const auto order = left.is_text() ? left.text() <=> right.text() : left.integer() <=> right.integer();
    return order == 0 ? symbol.ends_with('=') : (order < 0) == (symbol[0] == '<');
  }
  if (symbol == "+" && left.is_text()) return left.text() + right.text();
  if (symbol == "+" && left.is_list() && right.is_list()) {
    List both = items_of(context, left);
    for (const Value& item : items_of(context, right)) both.push_back(item);
    return both;
  }
  if (symbol == "*" && left.is_text()) {
    const int64_t count = std::clamp<int64_t>(right.integer(), 0, max_integer);
    context.charge(arithmetic("*", count, item_cost + left.weight()).integer());
    return join(context, List(count, left), "");
  }
  return arithmetic(symbol, left.integer(), right.integer());
}

Value slice(Context& context, const Value& input, const Value& start, const Value& stop, const Value& step) {
  const List items = items_of(context, input);
  const int64_t size = std::ssize(items);
  const int64_t stride = given(step) ? std::clamp(step.integer(), -max_integer, max_integer) : 1;
  if (stride == 0) fail("a slice's step cannot be 0");
  const int64_t lowest = stride > 0 ? 0 : -1;
  const auto bound = [&](const Value& index, bool at_low_end) {
    if (!given(index)) return at_low_end ? lowest : lowest + size;
    return std::clamp(index.integer() < 0 ? index.integer() + size : index.integer(), lowest, lowest + size);
  };
  const int64_t end = bound(stop, stride < 0);
  List part;
  for (int64_t i = bound(start, stride > 0); stride > 0 ? i < end : i > end; i += stride) part.push_back(items[i]);
  return input.is_text() ? join(context, part, "") : part;
}

}  // namespace kvpress::jinja
