#include "grading/math/compare.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <numeric>
#include <ranges>

#include "grading/patterns.hpp"
#include "text/unicode.hpp"

namespace kvpress::detail::math {
namespace {

/// With only round brackets, and braces.
std::string without_spacing(std::string_view formula) {
  static const Regex spacing(
      R"(\\(left|right|[bB]igg?[lr]?|displaystyle|[,;!\[\]()])|(?<=\\)[dt](?=frac)|[\s$]|[.?]\s*$)");
  std::string plain = replace_all(replaced(spacing, formula, ""), "−", "-");
  std::ranges::replace(plain, '[', '(');
  std::ranges::replace(plain, ']', ')');
  return plain;
}

std::string without_layout(std::string_view formula) {
  static const Regex braces("[{}]");
  return replaced(braces, without_spacing(formula), "");
}

/// The outermost groups, with their brackets or braces.
std::vector<std::string_view> groups_in(std::string_view formula) {
  std::vector<std::string_view> groups;
  size_t start = 0;
  int depth = 0;
  for (size_t i = 0; i < formula.size(); ++i) {
    if ((formula[i] == '(' || formula[i] == '{') && depth++ == 0) start = i;
    if ((formula[i] == ')' || formula[i] == '}') && --depth == 0)
      groups.push_back(formula.substr(start, i + 1 - start));
  }
  return groups;
}

std::string_view without_outer_brackets(std::string_view formula) {
  for (auto groups = groups_in(formula); !groups.empty() && groups[0] == formula; groups = groups_in(formula))
    formula = formula.substr(1, formula.size() - 2);
  return formula;
}

/// Of an equation, the last side. Where an equation is asked for, a side that is only a name or zero is passed over.
std::string result_side(std::string_view formula, bool wants_equation) {
  static const Regex side("[^=]++");
  static const Regex name(R"(^(0|[a-zA-Z](\([a-z]\))?)$)");
  std::string plain = without_spacing(formula);
  const std::vector<std::string_view> sides = matches(side, plain);
  for (const std::string_view candidate : sides | std::views::reverse) {
    if (!wants_equation || !has_match(name, candidate)) return std::string(without_outer_brackets(candidate));
  }
  return plain;
}

bool is_sum(std::string_view formula) {
  static const Regex sign(R"([^*/^](?<!\\cdot|\\times)[-+])");
  std::string outside;
  for (const std::string_view group : groups_in(formula)) {
    outside += std::string(before(group, formula)) + "()";
    formula = after(group, formula);
  }
  return has_match(sign, outside + std::string(formula));
}

/// The sums of which it is a product, each as often as its exponent says.
std::vector<std::string_view> sums_multiplied(std::string_view formula) {
  static const Regex exponent(R"(^\^\{?\K[1-9])");
  constexpr size_t max_factors = 1000;
  if (is_sum(formula)) return {formula};
  std::vector<std::string_view> sums;
  for (const std::string_view group : groups_in(formula)) {
    if (before(group, formula).ends_with('^')) continue;
    const std::string_view sequel = after(group, formula);
    const std::string_view digit = first_match(exponent, sequel);
    int power = digit.empty() ? 1 : digit[0] - '0';
    if (sequel.starts_with("²")) power = 2;
    if (sequel.starts_with("³")) power = 3;
    const std::vector<std::string_view> inner = sums_multiplied(group.substr(1, group.size() - 2));
    for (; power > 0 && sums.size() < max_factors; --power) sums.insert(sums.end(), inner.begin(), inner.end());
  }
  return sums;
}

/// Whether all the terms of a polynomial share a number or a variable.
bool has_common_factor(std::string_view sum) {
  static const Regex other_than_polynomial(R"([\\/.(])");
  static const Regex term("[^-+]++");
  static const Regex coefficient("^[0-9]{1,9}");
  if (has_match(other_than_polynomial, sum)) return false;
  int divisor = 0;
  std::string shared = "abcdefghijklmnopqrstuvwxyz";
  for (const std::string_view part : matches(term, sum)) {
    const std::string_view digits = first_match(coefficient, part);
    divisor = std::gcd(divisor, digits.empty() ? 1 : std::stoi(std::string(digits)));
    std::erase_if(shared, [&](char variable) { return part.find(variable) == part.npos; });
  }
  return divisor > 1 || !shared.empty();
}

bool is_less_factored(std::string_view given, std::string_view wanted) {
  if (is_sum(wanted)) return false;
  const std::vector<std::string_view> given_sums = sums_multiplied(given);
  const std::vector<std::string_view> wanted_sums = sums_multiplied(wanted);
  return is_sum(given) || given_sums.size() < wanted_sums.size() ||
         (std::ranges::any_of(given_sums, has_common_factor) && std::ranges::none_of(wanted_sums, has_common_factor));
}

/// As a factor or a base: not as a function's argument, or as all of a numerator.
bool has_bracketed_sum(std::string_view formula) {
  static const Regex sum(R"((?<![a-z]{2})\([^()]*[^()^][-+][^()]+\)(?!/))");
  return has_match(sum, without_layout(replace_all(replace_all(formula, "\\cdot", "*"), "\\times", "*")));
}

bool is_reducible(std::string_view formula) {
  static const Regex fraction(R"((?x) ^-? (?: [0-9]{0,9} \\frac \K (?:[0-9]|\{-?[0-9]{1,9}\}) (?:[0-9]|\{-?[0-9]{1,9}\})
                                            | [0-9]{1,9} / [0-9]{1,9} ) (?![0-9.^]))");
  static const Regex digits("[0-9]++");
  const std::string_view found = first_match(fraction, formula);
  std::vector<std::string_view> terms = matches(digits, found);
  if (terms.size() == 1) terms = {found.substr(0, 1), found.substr(1)};  // \frac68
  return !terms.empty() && std::gcd(std::stoi(std::string(terms[0])), std::stoi(std::string(terms[1]))) > 1;
}

bool has_root_in_denominator(std::string_view formula) {
  static const Regex root(R"((\}\{[^{}]*|/(\([^()]*|[0-9]*))(\\?sqrt|√))");
  return has_match(root, formula);
}

/// Finds one of `verbs` as an order, and not as in "a gas may expand" or "by what factor". Or else one of `forms`.
Regex order_to(std::string_view verbs, std::string_view forms) {
  return Regex(fmt::format(R"((?imx)
      (?: ^\W* | [.?!:,;)$]\s+ | \b(?:please|then|now|you|completely|fully|(?:simplify|expand|multiply)\ and)\s+ )
      (?:{0}) \b (?!\ (?:of|in)\b)
      | \b(?:to|and)\ (?:{0}) \ (?: [$(\\] | [0-9]*[a-z]\^
                                | (?:it|completely|fully|the\ (?:expression|polynomial|product))\b )
      | \b(?:{1})\b)",
                           verbs, forms));
}

bool repeats_task(std::string_view question, std::string_view given) {
  static const Regex task(
      R"((?x) \b(?i:simplify|evaluate|compute|calculate|expand|factor|rationalize) \b [a-zA-Z\ ]{0,40}? [:\s]++
      \K (?: \$\$?[^$]{1,500}\$ | \\[(\[].{1,500}?\\[)\]] | [-(0-9\\][^\n]{1,500}?(?=[.?]?(?:\n|\z|\ [A-Z])) )
      (?!\$?\ (?:when|if|for|at|where|given|mod))
      | \b(?i:express|write|convert)\ \K (?:\$[^$]{1,500}\$|[-0-9\\]\S{0,100}) (?=\ (?:as\ a|in\ scientific|to\ a)\b)
      | \bprime\ factori[sz]ation\ of\ \K \$?[0-9]++ (?=\$?[.?]) )");
  return std::ranges::any_of(matches(task, question), [&](std::string_view formula) {
    return without_layout(formula) == without_layout(given);
  });
}

}  // namespace

bool has_asked_form(std::string_view question, std::string_view wanted, std::string_view given) {
  static const Regex expand = order_to(R"(expand|multiply\ out)", R"(expanded\ form|(?:is|find)\ the\ expansion\ of)");
  static const Regex factor = order_to("factor|factori[sz]e", R"(factored\ form|factori[sz]ation\ of)");
  static const Regex reduce =
      order_to("simplify|reduce", R"(lowest\ terms|simplest\ form|(?:common|reduced|simplified)\ fraction)");
  static const Regex rationalize = order_to("rationali[sz]e", R"(rational\ denominator)");
  if (without_layout(wanted) == without_layout(given)) return true;
  const bool wants_equation = contains(wanted, "=");
  const std::string model = result_side(wanted, wants_equation);
  const std::string result = result_side(given, wants_equation);
  if (without_layout(model) == without_layout(result)) return true;
  if (has_match(expand, question) && !has_bracketed_sum(model) && has_bracketed_sum(result)) return false;
  if (has_match(factor, question) && is_less_factored(result, model)) return false;
  if (has_match(reduce, question) && !is_reducible(model) && is_reducible(result)) return false;
  if (has_match(rationalize, question) && !has_root_in_denominator(model) && has_root_in_denominator(result))
    return false;
  return !repeats_task(question, result);
}

}  // namespace kvpress::detail::math
