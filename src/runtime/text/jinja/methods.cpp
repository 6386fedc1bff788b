#include <utf8proc.h>

#include <algorithm>
#include <set>

#include "text/jinja/builtins.hpp"
#include "text/jinja/format.hpp"
#include "text/jinja/strings.hpp"
#include "text/unicode.hpp"

namespace kvpress::jinja {
namespace {

using detail::fail;
using Flavor = Value::Flavor;
using List = Value::List;

[[noreturn]] void refuse_method(std::string_view name) { fail("the method {:?} is not supported", name); }

bool is_uncased(char32_t code) {
  const utf8proc_category_t category = utf8proc_category(static_cast<utf8proc_int32_t>(code));
  return category < UTF8PROC_CATEGORY_LU || category > UTF8PROC_CATEGORY_LT;
}

/// rsplit() is split() in a mirror.
List split_from_end(Context& context, const std::string& text, const Value& separator, const Value& limit) {
  List parts = split(context, reversed(text), separator.is_given() ? reversed(separator.text()) : Value(), limit);
  std::ranges::reverse(parts);
  for (Value& part : parts) part = reversed(part.text());
  return parts;
}

Value partition(Context& context, const std::string& text, const Value& separator, bool from_end) {
  const Value once = int64_t{1};
  const List parts =
      from_end ? split_from_end(context, text, separator.text(), once) : split(context, text, separator.text(), once);
  if (parts.size() == 2) return {List{parts[0], separator, parts[1]}, Flavor::tuple};
  return {from_end ? List{"", "", text} : List{text, "", ""}, Flavor::tuple};
}

/// In characters, or -1.
int64_t position_of(Context& context, const std::string& text, const Value& part, bool from_end) {
  const List parts = partition(context, text, part, from_end).list();
  return parts[1].truth() ? parts[0].length() : -1;
}

bool has_affix(const std::string& text, const Value& affixes, bool at_start) {
  return std::ranges::any_of(affixes.is_list() ? affixes.list() : List{affixes}, [&](const Value& affix) {
    return at_start ? text.starts_with(affix.text()) : text.ends_with(affix.text());
  });
}

Value call_without_arguments(Context& context, std::string_view name, const std::string& text) {
  if (name == "upper") return detail::to_upper(text);
  if (name == "lower") return detail::to_lower(text);
  if (name == "title") return capitalize_words(text, is_uncased);
  if (name == "capitalize") return capitalize_words(text, [](char32_t) { return false; });
  if (name == "isspace") return !text.empty() && strip(context, text, {}, true, false).empty();
  refuse_method(name);
}

Value call_with_one_argument(Context& context, std::string_view name, const std::string& text, const Value& argument) {
  if (name == "startswith" || name == "endswith") return has_affix(text, argument, name == "startswith");
  if (name == "removeprefix") return text.substr(text.starts_with(argument.text()) ? argument.text().size() : 0);
  if (name == "removesuffix") {
    return text.substr(0, text.size() - (text.ends_with(argument.text()) ? argument.text().size() : 0));
  }
  if (name == "partition" || name == "rpartition") return partition(context, text, argument, name == "rpartition");
  if (name == "count") return int64_t{std::ssize(split(context, text, argument.text())) - 1};
  if (name == "join") return join(context, context.items_of(argument), text);
  if (name != "find" && name != "rfind" && name != "index" && name != "rindex") refuse_method(name);
  const int64_t position = position_of(context, text, argument, name.starts_with('r'));
  if (position < 0 && name.ends_with("index")) fail("{}() finds no such text", name);
  return position;
}

Value call_text_method(Context& context, std::string_view name, const Value& self, const Arguments& arguments) {
  const std::string& text = self.text();
  if (name == "strip" || name == "lstrip" || name == "rstrip") {
    return std::string(strip(context, text, arguments.bind("chars")[0], name != "rstrip", name != "lstrip"));
  }
  if (name == "split" || name == "rsplit") {
    const auto [separator, limit] = arguments.bind("sep", "maxsplit");
    return name == "split" ? split(context, text, separator, limit) : split_from_end(context, text, separator, limit);
  }
  if (name == "splitlines") return split_lines(context, text, arguments.bind("keepends")[0].truth());
  if (name == "replace") {
    const auto [from, to, limit] = arguments.bind("old", "new", "count");
    return replace(context, self, from, to, limit);
  }
  if (name == "format") return format_braces(context, text, arguments);
  const auto [argument] = arguments.bind("");
  if (arguments.positional.empty()) return call_without_arguments(context, name, text);
  return call_with_one_argument(context, name, text, argument);
}

/// What is cut from markup is markup too.
Value call_markup_method(Context& context, std::string_view name, const Value& self, const Arguments& arguments) {
  if (name == "join" || name == "replace" || name == "format") fail("{}() is not supported after `safe`", name);
  Value result = call_text_method(context, name, self, arguments);
  if (result.is_text()) return {result.text(), Flavor::markup};
  if (!result.is_list()) return result;
  List parts;
  for (const Value& part : result.list()) parts.emplace_back(part.text(), Flavor::markup);
  return {std::move(parts), result.flavor()};
}

Value call_map_method(Context& context, std::string_view name, const Value& self, const Arguments& arguments) {
  if (name == "get") {
    const auto [key, fallback] = arguments.bind("", "");
    if (const Value* const found = self.find(key)) return *found;
    return arguments.positional.size() > 1 ? fallback : nullptr;
  }
  if (name == "copy") return self;
  if (name != "items" && name != "keys" && name != "values") refuse_method(name);
  context.charge(4 * item_cost * self.length());
  List result;
  for (const auto& [key, value] : self.entries()) {
    if (name == "items") {
      result.emplace_back(List{key, value}, Flavor::tuple);
    } else {
      result.push_back(name == "keys" ? key : value);
    }
  }
  return {std::move(result), Flavor::view};
}

Value call_list_method(std::string_view name, const Value& self, const Arguments& arguments) {
  const List& items = self.list();
  if (name == "copy") return self;
  const auto [wanted] = arguments.bind("");
  if (name == "count") return int64_t{std::count(items.begin(), items.end(), wanted)};
  const auto found = std::find(items.begin(), items.end(), wanted);
  if (found == items.end()) fail("index() finds no such item");
  return int64_t{found - items.begin()};
}

}  // namespace

std::optional<Value> find_method(const Value& self, const std::string& name) {
  using Names = std::set<std::string_view>;
  // All of Python's, since a method hides a key of its name and counts as defined, whether or not we can call it.
  static const Names of_text{"capitalize",   "casefold",    "center",    "count",      "encode",       "endswith",
                             "expandtabs",   "find",        "format",    "format_map", "index",        "isalnum",
                             "isalpha",      "isascii",     "isdecimal", "isdigit",    "isidentifier", "islower",
                             "isnumeric",    "isprintable", "isspace",   "istitle",    "isupper",      "join",
                             "ljust",        "lower",       "lstrip",    "maketrans",  "partition",    "removeprefix",
                             "removesuffix", "replace",     "rfind",     "rindex",     "rjust",        "rpartition",
                             "rsplit",       "rstrip",      "split",     "splitlines", "startswith",   "strip",
                             "swapcase",     "title",       "translate", "upper",      "zfill"};
  static const Names of_list{"copy", "count", "index"};
  static const Names of_map{"copy", "fromkeys", "get", "items", "keys", "values"};
  static const Names changing_a_map{"clear", "pop", "popitem", "setdefault", "update"};

  if (self.is_map() && changing_a_map.contains(name)) return Value();  // As in transformers' sandbox.
  const bool exists = (self.is_text() && of_text.contains(name)) || (self.is_list() && of_list.contains(name)) ||
                      (self.is_map() && of_map.contains(name));
  if (!exists) return std::nullopt;
  return make_function([self, name](Context& context, const Arguments& arguments) {
    return call_method(context, name, self, arguments);
  });
}

Value call_method(Context& context, std::string_view name, const Value& self, const Arguments& arguments) {
  for (const Value& argument : arguments.positional) context.charge(argument.weight());
  for (const auto& entry : arguments.named) context.charge(entry.second.weight());
  if (self.is_map()) return call_map_method(context, name, self, arguments);
  context.charge(self.weight());
  if (self.is_list()) return call_list_method(name, self, arguments);
  if (self.flavor() == Flavor::markup) return call_markup_method(context, name, self, arguments);
  return call_text_method(context, name, self, arguments);
}

}  // namespace kvpress::jinja
