#include "grading/math/compare.hpp"

#include <algorithm>
#include <set>

#include "grading/math/parser.hpp"
#include "text/unicode.hpp"

namespace kvpress::detail::math {
namespace {

using Kind = Value::Kind;

constexpr size_t max_size = 2000;

bool is_same(const Value& reference, const Value& given);

bool is_equation(const Value& value) { return value.kind == Kind::relation && value.form == "="; }
bool is_assignment(const Value& value) { return is_equation(value) && !value.items[0].name.empty(); }
bool is_unordered(const Value& value) { return value.kind == Kind::list || value.kind == Kind::set; }
bool is_ratio(const Value& value) { return value.form == ":" && value.items.size() == 2; }

bool same_numbers(const Value& a, const Value& b) {
  if (!a.unit.empty() && !b.unit.empty()) return a.unit == b.unit && same(a.number, b.number);
  // A question may ask for a percentage, or for the share.
  const auto share = [](const Value& v) { return v.unit == "%" ? v.number / Number::integer(100) : v.number; };
  return same(a.number, b.number) || same(share(a), share(b));
}

bool same_in_order(const Value& reference, const Value& given) {
  return std::ranges::equal(reference.items, given.items, is_same);
}

bool same_in_any_order(const Value& reference, const Value& given) {
  if (reference.items.size() != given.items.size()) return false;
  std::vector<const Value*> unmatched;
  for (const Value& item : given.items) unmatched.push_back(&item);
  for (const Value& item : reference.items) {
    const auto match = std::ranges::find_if(unmatched, [&](const Value* other) { return is_same(item, *other); });
    if (match == unmatched.end()) return false;
    unmatched.erase(match);
  }
  return true;
}

/// x = 1, y = 2 has an order, but x = 1, x = 2 has none.
bool assigns_several_names(const Value& list) {
  std::set<std::string> names;
  for (const Value& item : list.items) {
    if (is_assignment(item)) names.insert(item.items[0].name);
  }
  return names.size() == list.items.size();
}

/// Two relations are the same if moving all to one side leaves multiples of each other.
bool same_relations(const Value& a, const Value& b) {
  if (a.form != b.form) return false;
  const auto has_two_numbers = [](const Value& v) {
    return v.items.size() == 2 && v.items[0].kind == Kind::number && v.items[1].kind == Kind::number;
  };
  if (same_in_order(a, b)) return true;
  if (!has_two_numbers(a) || !has_two_numbers(b)) return false;
  const auto is_solved = [](const Value& v) { return is_assignment(v) && v.items[1].number.is_constant(); };
  if (is_solved(a) && is_solved(b)) return false;
  const Number ratio = (a.items[0].number - a.items[1].number) / (b.items[0].number - b.items[1].number);
  const double factor = ratio.real_constant().value_or(0);
  return is_equation(a) ? factor != 0 : factor > 0;
}

bool is_same(const Value& reference, const Value& given) {
  if (reference.kind == Kind::relation && given.kind == Kind::relation) return same_relations(reference, given);
  if (is_assignment(reference)) return is_same(reference.items[1], given);
  if (is_equation(given)) return is_same(reference, given.items[1]);

  if (reference.kind == Kind::number && given.kind == Kind::number) return same_numbers(reference, given);
  if (is_ratio(reference) && given.kind == Kind::number)
    return same(reference.items[0].number / reference.items[1].number, given.number);
  if (reference.kind == Kind::number && is_ratio(given)) return is_same(given, reference);

  if (is_unordered(reference) && is_unordered(given)) {
    const bool order_stands_for_names = assigns_several_names(reference) != assigns_several_names(given);
    return order_stands_for_names ? same_in_order(reference, given) : same_in_any_order(reference, given);
  }
  if (reference.kind == Kind::tuple && given.kind == Kind::tuple)
    return reference.form == given.form && same_in_order(reference, given);
  // A point may be given as its coordinates.
  if (reference.form == "()" && given.kind == Kind::list) return same_in_order(reference, given);
  return reference.kind == Kind::list && assigns_several_names(reference) && given.form == "()" &&
         same_in_order(reference, given);
}

/// For what cannot be evaluated. Braces around one character change nothing, and spaces matter only between numbers.
std::string spelling(std::span<const Token> tokens) {
  std::string text;
  for (size_t i = 0; i < tokens.size(); ++i) {
    if (i + 2 < tokens.size() && tokens[i].text == "{" && tokens[i + 1].text.size() == 1 && tokens[i + 2].text == "}") {
      text += tokens[i + 1].text;
      i += 2;
    } else {
      if (i > 0 && tokens[i - 1].kind == Token::Kind::number && tokens[i].kind == Token::Kind::number) text += ' ';
      text += tokens[i].text;
    }
  }
  return text;
}

std::optional<Value> read(std::string_view text) {
  return text.size() > max_size ? std::nullopt : parse(tokenize(text));
}

}  // namespace

bool is_same_answer(std::string_view reference, std::string_view given) {
  if (reference.size() > max_size || given.size() > max_size)
    return !trim(reference).empty() && trim(reference) == trim(given);
  const std::vector<Token> wanted_tokens = tokenize(reference);
  const std::vector<Token> given_tokens = tokenize(given);
  if (wanted_tokens.empty()) return false;
  if (std::ranges::equal(wanted_tokens, given_tokens, {}, &Token::text, &Token::text)) return true;

  const std::optional<Value> wanted = parse(wanted_tokens);
  const std::optional<Value> value = parse(given_tokens);
  if (!wanted || !value) return to_lower(spelling(wanted_tokens)) == to_lower(spelling(given_tokens));
  if (wanted->kind == Kind::number && value->kind == Kind::list) {
    // "1/2 or 0.5" is one answer.
    if (std::ranges::all_of(value->items, [&](const Value& item) { return is_same(*wanted, item); })) return true;
    // The reference 110,130 may be two numbers.
    const std::optional<Value> list = read(replace_all(reference, ",", ", "));
    return list && reference.find(",0") == reference.npos && is_same(*list, *value);
  }
  return is_same(*wanted, *value);
}

bool is_readable(std::string_view text) { return read(text).has_value(); }

std::optional<double> real_value(std::string_view text) {
  const std::optional<Value> value = read(text);
  if (!value) return std::nullopt;
  const Value& result = is_equation(*value) ? value->items[1] : *value;
  return result.kind == Kind::number ? result.number.real_constant() : std::nullopt;
}

}  // namespace kvpress::detail::math
