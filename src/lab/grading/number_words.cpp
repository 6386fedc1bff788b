#include "grading/worded_values.hpp"

#include <fmt/format.h>

#include <map>
#include <utility>

#include "grading/patterns.hpp"
#include "text/unicode.hpp"

namespace kvpress::detail {
namespace {

using WordValues = std::map<std::string_view, int64_t>;

const WordValues& cardinals() {
  static const WordValues words{{"zero", 0},      {"a", 1},        {"one", 1},      {"two", 2},        {"three", 3},
                                {"four", 4},      {"five", 5},     {"six", 6},      {"seven", 7},      {"eight", 8},
                                {"nine", 9},      {"ten", 10},     {"eleven", 11},  {"twelve", 12},    {"thirteen", 13},
                                {"fourteen", 14}, {"fifteen", 15}, {"sixteen", 16}, {"seventeen", 17}, {"eighteen", 18},
                                {"nineteen", 19}, {"twenty", 20},  {"thirty", 30},  {"forty", 40},     {"fifty", 50},
                                {"sixty", 60},    {"seventy", 70}, {"eighty", 80},  {"ninety", 90}};
  return words;
}

std::vector<std::string_view> words_of_number(std::string_view phrase) {
  static const Regex word("[a-z]++");
  return matches(word, phrase);
}

int64_t whole_number(std::string_view phrase) {
  static const WordValues scales{{"thousand", 1'000}, {"million", 1'000'000}, {"billion", 1'000'000'000}};
  int64_t total = 0;
  int64_t group = 0;
  for (const std::string_view word : words_of_number(phrase)) {
    if (cardinals().contains(word)) group += cardinals().at(word);
    if (word == "hundred") group *= 100;
    if (word == "dozen") group *= 12;
    if (scales.contains(word)) total += std::exchange(group, 0) * scales.at(word);
  }
  return total + group;
}

/// `phrase` is in lower case.
std::string digits_of(std::string_view phrase) {
  static const Regex fraction(R"([a-z]++[-\ ](hal(f|ves)|(third|quarter|[a-z]{3,5}th)s?)$)");
  static const Regex point(R"(\ point\ )");
  static const WordValues denominators{{"hal", 2}, {"thi", 3}, {"qua", 4}, {"fou", 4}, {"fif", 5},
                                       {"six", 6}, {"sev", 7}, {"eig", 8}, {"nin", 9}, {"ten", 10}};
  if (const std::string_view part = first_match(fraction, phrase); !part.empty()) {
    const std::vector<std::string_view> words = words_of_number(part);
    const int64_t denominator = denominators.at(words[1].substr(0, 3));
    return fmt::format("{}/{}", whole_number(before(part, phrase)) * denominator + whole_number(words[0]), denominator);
  }
  const std::string_view mark = first_match(point, phrase);
  std::string digits = std::to_string(whole_number(before(mark, phrase)));
  if (mark.empty()) return digits;
  digits += '.';
  for (const std::string_view word : words_of_number(after(mark, phrase))) digits += std::to_string(whole_number(word));
  return digits;
}

}  // namespace

std::string with_digits(std::string_view text, const std::function<bool(std::string_view)>& counts) {
  static const Regex number(R"((?ix)
      (?(DEFINE)
        (?<digit> (?:one|two|three|four|five|six|seven|eight|nine) \b )
        (?<small> (?:twen|thir|for|fif|six|seven|eigh|nine)ty \b (?:[-\ ](?&digit))?
                | (?:ten|eleven|twelve|(?:thir|four|fif|six|seven|eigh|nine)teen) \b | (?&digit) )
        (?<group> (?:(?&small)|a) \ hundred \b (?:\ (?:and\ )?(?&small))? | (?&small) )
        (?<scale> (?:thousand|million|billion) \b )
        (?<part> (?:hal(?:f|ves)|(?:third|quarter|(?:four|fif|six|seven|eigh|nin|ten)th)s?) \b ) )
      \b (?: (?:the|these|those|all|both|first|last|other|step|part|case) \ (?&small) (?!\ (?:hundred|(?&scale)))
           | (?:each|every|any|no|this|that|which) \ one \b
           | one \ (?:of|another|by\ one|way|can|could|may|might|must|should|would|more\ time) \b
           | (?>(?&small)) - (?!(?&part)) [a-z]   # two-digit
         ) (*SKIP)(*FAIL)
      | (?<![\w\\-]|[0-9]\ ) (?: (?&digit) [-\ ] (?&part) (?<!\ quarter) (?!(?<=\ quarters)\ (?:and|in|left))
           | (?<=is\ ) a \ (?&part) (?=\.|$)
           | (?:(?&small)|(?<!half\ )a) \ dozen \b
           | (?: zero \b | (?:(?&group)|a(?=\ (?&scale))) (?:\ (?&scale) (?:,?\ (?:and\ )?(?&group))?){0,3} )
             (?: \ point (?:\ (?:zero\b|(?&digit))){1,9} | \ and\ (?:a|(?&digit)) [-\ ] (?&part) )? ))");
  std::string result;
  number.split(text, [&](std::string_view piece, bool is_number) {
    result += is_number && (!counts || counts(piece)) ? digits_of(to_lower(piece)) : std::string(piece);
  });
  return result;
}

}  // namespace kvpress::detail
