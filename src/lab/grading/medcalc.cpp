#include <algorithm>
#include <cmath>

#include "grading/conclusion.hpp"
#include "grading/graders.hpp"
#include "grading/math/compare.hpp"
#include "grading/patterns.hpp"
#include "text/unicode.hpp"

namespace kvpress::detail {
namespace {

std::string without_latex(std::string_view text) {
  static const Regex markup(R"(\\[a-z]{2,12}|\\[\ ,;()]|[{}*$'"])");
  return replaced(markup, text, "");
}

/// Reads answers of one fixed form, of which `parts` gives the numbers.
class PatternReader : public AnswerReader, ValueKind {
 public:
  using Parts = std::vector<int> (*)(std::string_view);

  PatternReader(const Regex& pattern, Parts parts, std::string_view question)
      : pattern_(pattern), parts_(parts), question_(searchable(question)) {}

  Opening opening(std::string_view text) const override {
    static const Regex prose(R"([\p{L}0-9])");
    const std::string line = without_latex(first_line(text));
    const std::string_view found = first_match(pattern_, line);
    const std::string_view sequel = after(found, line);
    if (found.empty() || has_match(prose, before(found, line)) || sequel.starts_with(' ')) return {};
    return {.answer = std::string(found), .is_bare = sequel.starts_with('.') || !has_match(prose, sequel)};
  }
  Finding stated(std::string_view line) const override {
    const std::string plain = without_latex(line);
    const std::string_view first = first_match(pattern_, plain);
    return trim(before(first, plain)).empty() ? Finding::of(first) : value_in_sentence(plain, question_, *this);
  }
  Finding concluded(std::string_view text) const override {
    return concluding_value(without_latex(text), question_, *this);
  }
  std::vector<std::string_view> mentions(std::string_view text) const override { return matches(pattern_, text); }
  bool are_same(std::string_view one, std::string_view other) const override { return parts_(one) == parts_(other); }

 private:
  const Regex& pattern_;
  Parts parts_;
  std::string question_;
};

std::vector<int> integers_in(std::string_view text) {
  static const Regex digits("[0-9]{1,9}");
  std::vector<int> values;
  for (const std::string_view match : matches(digits, text)) values.push_back(std::stoi(std::string(match)));
  return values;
}

const Regex& date_pattern() {
  static const Regex date(R"((?ix) (?<![0-9]) (?: [0-9]{1,2}[/-][0-9]{1,2}[/-][0-9]{4} | [0-9]{4}-[0-9]{1,2}-[0-9]{1,2}
      | (?<month>jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}\.?\ [0-9]{1,2}(?:st|nd|rd|th)?,?\ [0-9]{4}
      | [0-9]{1,2}\ (?&month)[a-z]{0,6},?\ [0-9]{4} ))");
  return date;
}

/// Month, day and year of the last date, or nothing.
std::vector<int> date_in(std::string_view text) {
  static const Regex month_name("[a-z]{3}");
  constexpr std::string_view months = "jan feb mar apr may jun jul aug sep oct nov dec";
  const std::string date = to_lower(last_match(date_pattern(), without_latex(text)));
  std::vector<int> parts = integers_in(date);
  if (parts.size() == 2) {
    parts.insert(parts.begin(), static_cast<int>(months.find(first_match(month_name, date)) / 4 + 1));
  } else if (!parts.empty() && parts[0] > 31) {
    std::ranges::rotate(parts, parts.begin() + 1);
  }
  return parts;
}

const Regex& age_pattern() {
  static const Regex age(R"((?ix) (?<![0-9.]) [0-9]{1,3} \ {0,3} (?:weeks?|wks?|w) (?![a-z])
                                  (?: [\ ,+]{0,4} (?:and\ {1,3})? [0-9]{1,3} \ {0,3} (?:days?|d) \b )?
                                  | \( [0-9]{1,3},\ ?[0-9] \) | ^[0-9]{1,3} (?:,\ ?|\+) [0-9]$ )");
  return age;
}

/// Weeks and days of the last gestational age, or nothing.
std::vector<int> age_in(std::string_view text) {
  std::vector<int> parts = integers_in(last_match(age_pattern(), without_latex(text)));
  if (parts.size() == 1) parts.push_back(0);
  return parts;
}

/// Clinical units such as mL/min/1.73 m² are no mathematics, so the number before them will do.
std::optional<double> measurement_in(std::string_view answer) {
  static const Regex number(R"([-−]?([0-9]{1,20}((,|\{,\})[0-9]{3}){0,5}(\.[0-9]{1,30})?|\.[0-9]{1,30}))");
  static const Regex equals(R"(=|≈|\\approx)");
  static const Regex alternative(R"(^(,|\ ?(\\text\{)?\ ?(or|and|to)\ ?\}?|\ ?[-–])\ ?[0-9])");
  static const Regex range(R"(^[0-9.]{1,20}-[0-9.]{1,20})");
  const std::string_view result = trim(after(last_match(equals, answer), answer));
  if (const std::optional<double> value = math::real_value(result); value && !has_match(range, result)) return value;
  const std::string_view first = first_match(number, result);
  return has_match(alternative, after(first, result)) ? std::nullopt : math::real_value(first);
}

bool is_age(std::string_view truth) { return !age_in(truth).empty() && truth.find_first_of("(wW") != truth.npos; }

Finding medcalc_answer(std::string_view truth, const Reply& reply) {
  if (!date_in(truth).empty()) return find_answer(reply, PatternReader(date_pattern(), date_in, reply.question));
  if (is_age(truth)) return find_answer(reply, PatternReader(age_pattern(), age_in, reply.question));
  return measurement_in(truth) ? final_value(reply, /*one_value=*/true) : final_words(reply);
}

bool meets_truth(const MedCalcTruth& expected, const std::string& answer) {
  if (const std::vector<int> date = date_in(expected.truth); !date.empty()) return date_in(answer) == date;
  if (is_age(expected.truth)) return age_in(answer) == age_in(expected.truth);

  const std::optional<double> truth = measurement_in(expected.truth);
  if (!truth) return math::is_same_answer(expected.truth, answer);
  const std::optional<double> value = measurement_in(answer);
  if (!value || (is_bound(answer) && !is_bound(expected.truth))) return false;

  // The limits go before the type, since rows that are typed integer may have a fractional truth and a range.
  const auto [low, high] = std::minmax(
      {measurement_in(expected.lower_limit).value_or(*truth), measurement_in(expected.upper_limit).value_or(*truth)});
  const bool is_count =
      low == high && *truth == std::round(*truth) && to_lower(trim(expected.output_type)) == "integer";
  return is_count ? std::nearbyint(*value) == *truth : *value >= low && *value <= high;
}

}  // namespace

Comparison compare_medcalc(const MedCalcTruth& expected, const Reply& reply) {
  const Finding given = medcalc_answer(expected.truth, reply);
  return {expected.truth, given, meets_truth(expected, given.answer())};
}

}  // namespace kvpress::detail
