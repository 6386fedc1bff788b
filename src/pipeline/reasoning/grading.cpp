#include "pipeline/reasoning/grading.hpp"

#include <charconv>
#include <kvpress/pipeline/teacher_student.hpp>
#include <numeric>

#include "pipeline/data/references.hpp"
#include "text/regex.hpp"
#include "text/unicode.hpp"

namespace kvpress {
namespace {

using detail::Regex;
using detail::replace_all;
using detail::trim;

std::vector<std::string> matches(const Regex& pattern, std::string_view text) {
  std::vector<std::string> found;
  pattern.split(text, [&](std::string_view piece, bool is_match) {
    if (is_match) found.emplace_back(piece);
  });
  return found;
}

std::string without(const Regex& pattern, std::string_view text) {
  std::string rest;
  pattern.split(text, [&](std::string_view piece, bool is_match) { rest += is_match ? "" : piece; });
  return rest;
}

/// The contents of the last box that is closed, with its inner braces. An empty one only echoes the prompt.
std::optional<std::string> last_box(std::string_view text) {
  std::vector<size_t> open;  // Where each open brace's contents start; npos unless it is a box's.
  std::optional<std::string_view> last;
  for (size_t i = 0; i < text.size(); ++i) {
    if (text[i] == '\\' && i + 1 < text.size() && (text[i + 1] == '{' || text[i + 1] == '}')) {
      ++i;
    } else if (text[i] == '{') {
      const std::string_view before = detail::trim_right(text.substr(0, i));
      open.push_back(before.ends_with("\\boxed") || before.ends_with("\\fbox") ? i + 1 : text.npos);
    } else if (text[i] == '}' && !open.empty()) {
      if (open.back() != text.npos && open.back() < i) last = text.substr(open.back(), i - open.back());
      open.pop_back();
    }
  }
  return last ? std::optional<std::string>(*last) : std::nullopt;
}

std::string normalize_math(std::string_view text) {
  static const Regex units(R"((?<=[\d}])\s*(\\[ ,;])?\\(text|mbox|mathrm)\{[^{}\d]*\}(\^\d)?\s*$)");
  static const Regex noise(
      R"(\\(left|right|displaystyle|text(bf)?|math(rm|bf)|mbox)(?![a-z])|\\[,;:! ]|\^\{?\\circ\}?|\\?[$%]|°|\s)");
  static const Regex framing(R"(^[a-zA-Z]=(?=[^=]+$)|\.$)");
  static const Regex grouped(R"(^-?\d{1,3}(,\d{3})+(\.\d+)?$)");
  std::string result = without(noise, without(units, text));
  for (const auto& [from, to] :
       {std::pair{"\\dfrac", "\\frac"}, {"\\tfrac", "\\frac"}, {"{,}", ","}, {"\xE2\x88\x92", "-"}}) {
    result = replace_all(result, from, to);
  }
  if (result.starts_with('{') && result.find_first_of("{}", 1) == result.size() - 1)
    result = result.substr(1, result.size() - 2);
  result = without(framing, result);
  // Braces around one character change nothing: \frac12 is \frac{1}{2}.
  for (size_t i = 0; i + 2 < result.size(); ++i) {
    if (result[i] == '{' && result[i + 2] == '}' && (i == 0 || result[i - 1] != '\\'))
      result.replace(i, 3, 1, result[i + 1]);
  }
  return matches(grouped, result).empty() ? result : replace_all(result, ",", "");
}

std::optional<double> plain_number(std::string_view text) {
  double value = 0;
  const auto [end, error] = std::from_chars(text.begin() + (text.starts_with('+') ? 1 : 0), text.end(), value);
  return error == std::errc() && end == text.end() && std::isfinite(value) ? std::optional(value) : std::nullopt;
}

/// A decimal, a/b or \frac{a}{b}.
std::optional<double> number_of(std::string_view text) {
  static const Regex fraction(R"(^-?\\frac(\d|\{-?[\d.]+\}){2}$)");
  static const Regex argument(R"(\{-?[\d.]+\}|\d)");
  std::vector<std::string> parts;
  if (!matches(fraction, text).empty()) {
    for (const std::string& part : matches(argument, text))
      parts.push_back(part[0] == '{' ? part.substr(1, part.size() - 2) : part);
  } else if (const size_t slash = text.find('/'); slash != text.npos) {
    parts = {std::string(text.substr(0, slash)), std::string(text.substr(slash + 1))};
  } else {
    return plain_number(text);
  }
  const auto above = plain_number(parts[0]);
  const auto below = plain_number(parts[1]);
  if (!above || !below || *below == 0) return std::nullopt;
  return (text.starts_with("-\\") ? -1 : 1) * *above / *below;
}

std::vector<std::string> numbers_in(std::string_view text) {
  static const Regex number(
      R"(-?\\[dt]?frac\{-?\d+\}\{\d+\}|((?<![\w)])-)?(\d{1,3}(,\d{3})+(?!\d)|\d+|(?=\.\d))(\.\d+)?(/\d+(?![\d/]))?)");
  return matches(number, text);
}

/// The last box, else the first number after the last "answer is", else the last number, else the whole text.
std::string final_answer(std::string_view response) {
  static const Regex stated(R"((?i)answer(\s+is|\s*:)[^\n]*)");
  if (const auto box = last_box(response)) return *box;
  const std::vector<std::string> statements = matches(stated, response);
  if (!statements.empty() && !numbers_in(statements.back()).empty() &&
      statements.back().find('=') == std::string::npos) {
    return numbers_in(statements.back()).front();
  }
  const std::vector<std::string> numbers = numbers_in(response);
  return numbers.empty() ? std::string(response) : numbers.back();
}

bool math_is_right(std::string reference, std::string_view response) {
  if (const size_t mark = reference.rfind("####"); mark != std::string::npos) reference.erase(0, mark + 4);  // GSM8K
  const std::string wanted = normalize_math(last_box(reference).value_or(reference).substr(0, 10'000));
  const std::string given = normalize_math(final_answer(response).substr(0, 10'000));
  const auto a = number_of(wanted);
  const auto b = number_of(given);
  if (!a || !b) return !wanted.empty() && detail::to_lower(wanted) == detail::to_lower(given);
  return *a == *b || (*a != std::floor(*a) && std::abs(*a - *b) <= 1e-9 * std::abs(*a));
}

std::vector<double> integers_in(std::string_view text) {
  static const Regex digits(R"([0-9]+)");
  std::vector<double> values;
  for (const std::string& match : matches(digits, text)) values.push_back(plain_number(match).value_or(NAN));
  return values;
}

/// Month, day and year of the last date.
std::vector<double> date_in(std::string_view text) {
  static const Regex date(R"(\d{1,2}/\d{1,2}/\d{4}|\d{4}-\d{1,2}-\d{1,2})");
  const std::vector<std::string> dates = matches(date, text);
  std::vector<double> parts = integers_in(dates.empty() ? "" : dates.back());
  if (!parts.empty() && parts[0] > 31) std::ranges::rotate(parts, parts.begin() + 1);
  return parts;
}

bool medcalc_is_right(const detail::Record& input, const std::string& reference, std::string_view response) {
  const std::string given = last_box(response).value_or(std::string(response));
  if (!date_in(reference).empty()) return date_in(given) == date_in(reference);
  if (reference.find("week") != std::string::npos) {
    const std::vector<double> wanted = integers_in(reference);
    const std::vector<double> all = integers_in(given);
    return all.size() >= wanted.size() && std::equal(wanted.rbegin(), wanted.rend(), all.rbegin());
  }
  const std::vector<std::string> numbers = numbers_in(replace_all(final_answer(response), "{,}", ","));
  const auto value = number_of(numbers.empty() ? "" : normalize_math(numbers.front()));
  const auto truth = number_of(normalize_math(reference));
  if (!value || !truth) return !truth && math_is_right(reference, response);
  if (detail::to_lower(input.text_or_empty({"Output Type"})) == "integer") return std::nearbyint(*value) == *truth;
  const auto limit = [&](std::string_view name) {
    return plain_number(trim(input.text_or_empty({name}))).value_or(*truth);
  };
  const auto [low, high] = std::minmax({limit("Lower Limit"), limit("Upper Limit")});
  return *value >= low && *value <= high;
}

std::string choice_in(std::string_view response) {
  static const Regex alone(R"((?<![A-Za-z\\])[A-Z](?![A-Za-z]))");
  static const Regex stated(R"((?i:answer|choice|option)(\s+is)?[\s:*(]+\K[A-Z](?![A-Za-z']))");
  static const Regex marked(R"((?<=\()[A-Z](?=\))|^\W*\K[A-Z](?=[.):*]|\s*$))");
  if (const auto box = last_box(response)) {
    const std::vector<std::string> letters = matches(alone, box->size() == 1 ? detail::to_upper(*box) : *box);
    return letters.empty() ? "" : letters.front();
  }
  for (const Regex* const pattern : {&stated, &marked}) {
    if (const auto letters = matches(*pattern, response); !letters.empty()) return letters.back();
  }
  return "";
}

}  // namespace

detail::Interval detail::score_interval(std::span<const double> scores) {
  if (scores.empty()) return {0, 0, 1};
  constexpr double z = 1.959964;
  const auto n = static_cast<double>(scores.size());
  const double mean = std::accumulate(scores.begin(), scores.end(), 0.0) / n;
  const double centre = (mean + z * z / (2 * n)) / (1 + z * z / n);
  const double reach = z * std::sqrt(std::max(0.0, mean * (1 - mean)) / n + z * z / (4 * n * n)) / (1 + z * z / n);
  return {mean, std::clamp(centre - reach, 0.0, mean), std::clamp(centre + reach, std::min(mean, 1.0), 1.0)};
}

detail::Interval detail::mean_interval(std::span<const double> values) {
  const auto n = static_cast<double>(values.size());
  const double mean = std::accumulate(values.begin(), values.end(), 0.0) / n;
  if (values.size() < 2) return {mean, mean, mean};
  double squares = 0;
  for (const double value : values) squares += (value - mean) * (value - mean);
  constexpr std::array few{12.706, 4.303, 3.182, 2.776};
  // Beyond the table, the first terms of the quantile's expansion in 1 / (n − 1) are within 1%.
  const double t = values.size() - 2 < few.size() ? few[values.size() - 2]
                                                  : 1.959964 + 2.3723 / (n - 1) + 2.8225 / ((n - 1) * (n - 1));
  const double reach = t * std::sqrt(squares / (n - 1) / n);
  return {mean, mean - reach, mean + reach};
}

std::optional<double> grade(const Row& row, std::string_view response) {
  const detail::Json answer = detail::parse_json(row.answer, row.place);
  const std::vector<std::string> references = detail::as_texts(answer);
  if (row.mode == "ifeval" || row.mode == "livecodebench" || answer.is_null() || references.empty() ||
      references[0].empty()) {
    return std::nullopt;
  }
  const detail::Record input{detail::parse_json(row.input, row.place), row.place};
  if (row.mode == "ruler") return detail::text_score(input, references, response);
  return std::ranges::any_of(references, [&](const std::string& reference) {
    if (row.mode == "medcalc") return medcalc_is_right(input, detail::as_text(answer), response);
    return row.mode == "medxpertqa" ? choice_in(response) == detail::to_upper(trim(reference))
                                    : math_is_right(reference, response);
  });
}

}  // namespace kvpress
