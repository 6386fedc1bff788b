#include <algorithm>
#include <bit>
#include <charconv>
#include <cmath>

#include "text/jinja/builtins.hpp"
#include "text/jinja/format.hpp"
#include "text/jinja/strings.hpp"
#include "text/unicode.hpp"

namespace kvpress::jinja {
namespace {

using detail::fail;
using Flavor = Value::Flavor;
using List = Value::List;

/// One use of a filter.
struct Use {
  Context& context;
  std::string_view name;
  const Value& input;
  const Arguments& arguments;

  List items() const { return context.items_of(input); }
  /// Unlike to_text(), it keeps markup as markup.
  Value text() const { return input.is_text() ? input : to_text(input); }
};

// Numbers and text

std::optional<double> as_number(Context& context, const Value& value) {
  if (value.is_number() || !value.is_defined()) return value.real();
  if (!value.is_text()) return std::nullopt;
  std::string_view digits = strip(context, value.text(), {}, true, true);
  if (digits.starts_with('+')) digits.remove_prefix(1);
  double number = 0;
  const auto [end, error] = std::from_chars(digits.begin(), digits.end(), number);
  return error == std::errc() && end == digits.end() ? std::optional(number) : std::nullopt;
}

Value to_number(const Use& use) {
  const auto [fallback] = use.arguments.bind("default");
  const std::optional<double> number = as_number(use.context, use.input);
  if (!number && fallback.is_defined()) return fallback;
  if (use.name == "float") return number.value_or(0);
  if (!(std::abs(number.value_or(0)) < 0x1p53)) fail("a number is too large");
  return static_cast<int64_t>(number.value_or(0));
}

Value absolute(const Use& use) {
  return use.input.is_real() ? Value(std::abs(use.input.real())) : Value(std::abs(use.input.integer()));
}

Value by_default(const Use& use) {
  const auto [fallback, if_false] = use.arguments.bind("default_value", "boolean");
  if (if_false.truth() ? use.input.truth() : use.input.is_defined()) return use.input;
  return use.arguments.positional.empty() && !fallback.is_defined() ? "" : fallback;
}

Value as_method(const Use& use) {
  return call_method(use.context, use.name == "trim" ? "strip" : use.name, use.text(), use.arguments);
}

/// The filter has other word boundaries than the method.
Value title(const Use& use) {
  return capitalize_words(to_text(use.input), [](char32_t code) {
    return is_python_space(code) || std::u32string_view(U"-({[<").find(code) != std::u32string_view::npos;
  });
}

Value replace_text(const Use& use) {
  const auto [from, to, limit] = use.arguments.bind("old", "new", "count");
  use.context.charge(from.weight() + to.weight());
  return replace(use.context, to_text(use.input), to_text(from), to_text(to), limit);
}

Value indent(const Use& use) {
  const auto [width, first, blank] = use.arguments.bind("width", "first", "blank");
  const Value margin =
      width.is_text() ? width : apply_operator(use.context, "*", " ", width.is_defined() ? width : int64_t{4});
  std::string result;
  const List lines = split_lines(use.context, use.input.text() + "\n");
  for (const Value& line : lines) {
    use.context.charge(margin.weight());
    const bool is_first = &line == lines.data();
    if (!is_first) result += '\n';
    if (is_first ? first.truth() : blank.truth() || line.truth()) result += margin.text();
    result += line.text();
  }
  return {std::move(result), use.input.flavor()};
}

Value format_text(const Use& use) {
  if (!use.arguments.named.empty()) fail("the filter \"format\" is not supported with named arguments");
  return apply_operator(use.context, "%", use.text(), Value(use.arguments.positional, Flavor::tuple));
}

// Sequences

/// Follows a path such as "function.name" or "0". Without one, it is the item itself.
Value at_path(Context& context, Value item, const Value& path, const Value& fallback = {}) {
  if (!path.is_given()) return item;
  context.charge(path.weight());
  for (const Value& part : path.is_text() ? split(context, path.text(), ".") : List{path}) {
    const bool is_index =
        part.is_text() && part.truth() && part.text().find_first_not_of("0123456789") == std::string::npos;
    item = get_item(context, item, is_index ? apply_filter(context, "int", part, {}) : part);
    if (!item.is_defined() && fallback.is_given()) item = fallback;
  }
  return item;
}

List at_paths(const Use& use, const Value& path, const Value& fallback = {}) {
  List items = use.items();
  for (Value& item : items) item = at_path(use.context, item, path, fallback);
  return items;
}

/// Each item after what it is compared by.
Value::Entries with_keys(Context& context, const List& items, const Value& path, const Value& case_sensitive) {
  Value::Entries keyed;
  for (const Value& item : items) {
    const Value key = at_path(context, item, path);
    context.charge(key.weight() * static_cast<int64_t>(std::bit_width(items.size())));
    keyed.emplace_back(key.is_text() && !case_sensitive.truth() ? detail::to_lower(key.text()) : key, item);
  }
  return keyed;
}

List sorted(Value::Entries keyed, bool backwards) {
  std::ranges::stable_sort(keyed, [&](const auto& a, const auto& b) {
    return a.first != b.first && (backwards ? is_less(b.first, a.first) : is_less(a.first, b.first));
  });
  List items;
  for (const auto& entry : keyed) items.push_back(entry.second);
  return items;
}

Value sort(const Use& use) {
  const auto [backwards, case_sensitive, paths] = use.arguments.bind("reverse", "case_sensitive", "attribute");
  // Stable sorts from the last attribute to the first give the order by all of them.
  List keys = paths.is_text() ? split(use.context, paths.text(), ",") : List{paths};
  std::ranges::reverse(keys);
  List items = use.items();
  for (const Value& path : keys) items = sorted(with_keys(use.context, items, path, case_sensitive), backwards.truth());
  return items;
}

List pairs_of(const Use& use) {
  if (!use.input.is_map()) use.input.refuse("a mapping");
  return call_method(use.context, "items", use.input).items();
}

Value sort_entries(const Use& use) {
  const auto [case_sensitive, by, backwards] = use.arguments.bind("case_sensitive", "by", "reverse");
  const int64_t part = by == Value("value") ? 1 : 0;
  return sorted(with_keys(use.context, pairs_of(use), part, case_sensitive), backwards.truth());
}

Value extreme(const Use& use) {
  const auto [case_sensitive, path] = use.arguments.bind("case_sensitive", "attribute");
  const List items = sorted(with_keys(use.context, use.items(), path, case_sensitive), use.name == "max");
  return items.empty() ? Value() : items.front();
}

Value unique(const Use& use) {
  const auto [case_sensitive, path] = use.arguments.bind("case_sensitive", "attribute");
  const Value::Entries keyed = with_keys(use.context, use.items(), path, case_sensitive);
  // A mapping keeps a key's first place and its last value.
  const Value places(keyed);
  const Value first_items(Value::Entries(keyed.rbegin(), keyed.rend()));
  List items;
  for (const auto& entry : places.entries()) items.push_back(*first_items.find(entry.first));
  return {std::move(items), Flavor::generator};
}

Value sum(const Use& use) {
  const auto [path, start] = use.arguments.bind("attribute", "start");
  Value total = start.is_defined() ? start : int64_t{0};
  for (const Value& item : at_paths(use, path)) total = apply_operator(use.context, "+", total, item);
  return total;
}

Value join_items(const Use& use) {
  const auto [separator, path] = use.arguments.bind("d", "attribute");
  use.context.charge(separator.weight());
  return join(use.context, at_paths(use, path), to_text(separator));
}

Value first_or_last(const Use& use) {
  const List items = use.items();
  if (items.empty()) return {};
  return use.name == "first" ? items.front() : items.back();
}

Value reverse(const Use& use) {
  if (use.input.is_text()) return {reversed(use.input.text()), use.input.flavor()};
  List items = use.items();
  std::ranges::reverse(items);
  return {std::move(items), use.input.flavor() == Flavor::generator ? Flavor::plain : Flavor::generator};
}

/// select, reject, selectattr and rejectattr. Like `map`, they take none for an empty list.
Value select(const Use& use) {
  const bool by_attribute = use.name.ends_with("attr");
  const Arguments test = use.arguments.after(by_attribute ? 1 : 0);
  List kept;
  for (const Value& item : use.input.truth() ? use.items() : List()) {
    use.context.charge(item_cost * std::ssize(test.positional));
    const Value subject = by_attribute ? at_path(use.context, item, use.arguments.positional[0]) : item;
    const bool passes = test.positional.empty()
                            ? subject.truth()
                            : apply_test(use.context, test.positional[0].text(), subject, test.after(1));
    if (passes == use.name.starts_with("select")) kept.push_back(item);
  }
  return {std::move(kept), Flavor::generator};
}

Value map(const Use& use) {
  if (!use.input.truth()) return {List(), Flavor::generator};
  if (use.arguments.positional.empty()) {
    const auto [path, fallback] = use.arguments.bind("attribute", "default");
    return {at_paths(use, path, fallback), Flavor::generator};
  }
  const StackUse nested(use.context, 4);  // The filter may be `map` again.
  const Arguments rest = use.arguments.after(1);
  use.context.charge(item_cost * std::ssize(rest.positional));
  List items = use.items();
  for (Value& item : items) item = apply_filter(use.context, use.arguments.positional[0].text(), item, rest);
  return {std::move(items), Flavor::generator};
}

Value length(const Use& use) { return use.input.length(); }
Value escape(const Use& use) { return escape_html(use.input); }

bool is_same(const Value& left, const Value& right) {
  if (right.is_none()) return left.is_none();
  if (!right.is_flag()) right.refuse("true, false or none after `sameas`");
  return left.is_flag() && left == right;
}

}  // namespace

Value apply_filter(Context& context, std::string_view name, const Value& input, const Arguments& arguments) {
  static const std::map<std::string_view, Value (*)(const Use&)> filters{
      {"abs", absolute},
      {"capitalize", as_method},
      {"count", length},
      {"d", by_default},
      {"default", by_default},
      {"dictsort", sort_entries},
      {"e", escape},
      {"escape", escape},
      {"first", first_or_last},
      {"float", to_number},
      {"format", format_text},
      {"indent", indent},
      {"int", to_number},
      {"items",
       [](const Use& use) { return Value(use.input.is_defined() ? pairs_of(use) : List(), Flavor::generator); }},
      {"join", join_items},
      {"last", first_or_last},
      {"length", length},
      {"list", [](const Use& use) { return Value(use.items()); }},
      {"lower", as_method},
      {"map", map},
      {"max", extreme},
      {"min", extreme},
      {"reject", select},
      {"rejectattr", select},
      {"replace", replace_text},
      {"reverse", reverse},
      {"safe", [](const Use& use) { return Value(to_text(use.input), Flavor::markup); }},
      {"select", select},
      {"selectattr", select},
      {"sort", sort},
      {"string", [](const Use& use) { return use.text(); }},
      {"sum", sum},
      {"title", title},
      {"tojson", [](const Use& use) { return Value(to_json(use.context, use.input, use.arguments)); }},
      {"trim", as_method},
      {"unique", unique},
      {"upper", as_method}};
  const auto found = filters.find(name);
  if (found == filters.end()) fail("the filter {:?} is not supported", name);
  // Templates ask for the number of messages at each message.
  const bool only_counts = found->second == length && !input.is_text();
  context.charge(only_counts ? 0 : input.weight());
  return found->second({context, name, input, arguments});
}

bool apply_test(Context& context, std::string_view name, const Value& input, const Arguments& arguments) {
  static const std::map<std::string_view, std::string_view> comparisons{
      {"==", "=="},         {"eq", "=="},      {"equalto", "=="}, {"!=", "!="}, {"ne", "!="}, {"<", "<"},
      {"lt", "<"},          {"lessthan", "<"}, {"<=", "<="},      {"le", "<="}, {">", ">"},   {"gt", ">"},
      {"greaterthan", ">"}, {">=", ">="},      {"ge", ">="},      {"in", "in"}};
  const auto [argument] = arguments.bind("");
  if (const auto found = comparisons.find(name); found != comparisons.end()) {
    return apply_operator(context, found->second, input, argument).truth();
  }
  if (name == "sameas") return is_same(input, argument);
  if (name == "divisibleby") return !apply_operator(context, "%", input.real(), argument).truth();
  if (name == "odd" || name == "even") return (input.integer() % 2 == 0) == (name == "even");
  if (name == "defined" || name == "undefined") return input.is_defined() == (name == "defined");
  if (name == "true" || name == "false") return is_same(input, name == "true");
  if (name == "none") return input.is_none();
  if (name == "boolean") return input.is_flag();
  if (name == "number") return input.is_number();
  if (name == "integer") return input.is_digits() || (input.is_integer() && !input.is_flag());
  if (name == "float") return input.is_real() && !input.is_digits();
  if (name == "string") return input.is_text();
  if (name == "mapping") return input.is_map();
  const bool has_indices = !input.is_defined() || input.is_text() || input.is_list() || input.is_map();
  if (name == "sequence") return has_indices;
  if (name == "iterable") return has_indices || input.is_sequence();
  fail("the test {:?} is not supported", name);
}

}  // namespace kvpress::jinja
