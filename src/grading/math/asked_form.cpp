#include "grading/math/asked_form.hpp"

#include <algorithm>
#include <numeric>

#include "grading/patterns.hpp"

namespace kvpress::detail::math {
namespace {

std::string without_layout(std::string_view formula) {
  static const Regex layout(R"(\\(left|right|displaystyle|[,;!\[\]()])|(?<=\\)[dt](?=frac)|[\s{}$]|[.?]\s*$)");
  return replaced(layout, formula, "");
}

/// As a factor or a base: not as a function's argument, or as all of a numerator.
bool has_bracketed_sum(std::string_view formula) {
  static const Regex sum(R"((?<![a-z]{2})\([^()]*[^()^][-+][^()]+\)(?!/))");
  return has_match(sum, without_layout(formula));
}

bool is_reducible(std::string_view formula) {
  static const Regex fraction(R"(^\$?-?(\\[dt]?frac\{[0-9]{1,9}\}\{[0-9]{1,9}\}|[0-9]{1,9} ?/ ?[0-9]{1,9})\$?$)");
  static const Regex digits("[0-9]++");
  const std::vector<std::string_view> terms = matches(digits, first_match(fraction, formula));
  return !terms.empty() && std::gcd(std::stoi(std::string(terms[0])), std::stoi(std::string(terms[1]))) > 1;
}

bool repeats_task(std::string_view question, std::string_view given) {
  static const Regex task(
      R"((?x) \b(?i:simplify|evaluate|compute|calculate|expand|factor|rationalize) \b [a-zA-Z\ ]{0,40}? [:\s]++
      \K (?: \$\$?[^$]{1,500}\$ | \\[(\[].{1,500}?\\[)\]] | [-(0-9\\][^\n]{1,500}?(?=[.?]?(?:\n|\z|\ [A-Z])) )
      (?!\$?\ (?:when|if|for|at|where|given|mod)) )");
  return std::ranges::any_of(matches(task, question), [&](std::string_view formula) {
    return without_layout(formula) == without_layout(given);
  });
}

}  // namespace

bool has_asked_form(std::string_view question, std::string_view wanted, std::string_view given) {
  static const Regex expand(R"((?i)\b(expand|multiply out|expanded form)\b)");
  static const Regex factor(R"(\bFactor\b|(?i:\b(factori[sz]e|factored form|(completely|fully) factor)\b))");
  static const Regex reduce(
      R"((?i)\b(lowest terms|simplest form|simplify|reduce the|(common|reduced|simplified) fraction)\b)");
  if (without_layout(wanted) == without_layout(given)) return true;
  if (has_match(expand, question) && !has_bracketed_sum(wanted) && has_bracketed_sum(given)) return false;
  if (has_match(factor, question) && has_bracketed_sum(wanted) && !has_bracketed_sum(given)) return false;
  if (has_match(reduce, question) && !is_reducible(wanted) && is_reducible(given)) return false;
  return !repeats_task(question, given);
}

}  // namespace kvpress::detail::math
