#include "data/words.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <charconv>

#include "text/unicode.hpp"

namespace kvpress::detail {
namespace {

/// These scripts join words, or words and their particles, without spaces. So each of their characters is a word.
constexpr std::string_view unspaced =
    R"(\p{sc=Han}\p{sc=Hiragana}\p{sc=Katakana}\x{30FC}\p{sc=Hangul}\p{sc=Thai}\p{sc=Lao}\p{sc=Khmer}\p{sc=Myanmar})";
constexpr std::string_view numeral_syntax =
    R"(([0-9]{1,3}(,[0-9]{3}(?![0-9])){1,30}|[0-9]++|(?<![a-z0-9.)])(?=\.[0-9]))(\.[0-9]++(e[-+]?[0-9]++)?|e[-+][0-9]{1,3}(?![-\w]))?)";

/// Matches one word, number or sign of folded text.
Regex word_pattern() {
  const std::string letter = fmt::format(R"([^\p{{Z}}\p{{P}}\p{{S}}\p{{C}}{}])", unspaced);
  const std::string code = "[0-9]++[a-z]++[0-9]" + letter + "*+";                   // 18a7
  const std::string compound = R"([0-9]++((\.[0-9]++){2,30}|:[0-9]{2}(?![0-9])))";  // 1.18.5, 18:30
  const std::string minus = R"(((?<![-a-z0-9)%])-(?=\.?[0-9]))?)";                  // Not in 10-18
  const std::string fraction = "(?<![0-9]/)[0-9]++/[0-9]++(?!/[0-9])";              // Not a date
  const std::string word = letter + R"(++((?<=[0-9])\.[0-9]++){0,30})";             // Also v1.18
  return Regex(fmt::format(R"({}|{}|{}({}|{})|{}|(?=[{}])\X|\S)", code, compound, minus, fraction, numeral_syntax, word,
                           unspaced));
}

/// Folds the signs that keyboards lack, too. A Chinese comma never stands between thousands.
std::string fold_with_signs(std::string_view text) {
  std::string folded = fold_text(replace_all(text, "，", ", "));
  for (const auto& [from, to] : {std::pair{"−", "-"}, {"‐", "-"}, {"‘", "'"}, {"’", "'"}, {"“", "\""}, {"”", "\""}}) {
    folded = replace_all(folded, from, to);
  }
  return folded;
}

bool is_folded_number(std::string_view word) {
  static const Regex pattern(fmt::format("^-?{}$", numeral_syntax));
  return is_all(pattern, word);
}

/// One spelling for 1,500, 1500.0 and 1.5e3. It works on the digits, since a long code would not survive as a double.
std::string plain_number(std::string_view word, bool keep_zeros) {
  std::string digits = replace_all(word, ",", "");
  if (double value = 0; contains(digits, "e")) {
    if (std::from_chars(digits.data(), digits.data() + digits.size(), value).ec != std::errc()) return digits;
    std::array<char, 400> fixed{};
    return {fixed.data(),
            std::to_chars(fixed.data(), fixed.data() + fixed.size(), value, std::chars_format::fixed).ptr};
  }
  const size_t point = digits.find('.');
  if (point == std::string::npos) return digits;
  if (const size_t last = digits.find_last_not_of('0'); last == point) {
    digits.erase(point);
  } else if (!keep_zeros) {
    digits.erase(last + 1);
  }
  const bool starts_at_point = point == 0 || digits[point - 1] == '-';
  return starts_at_point ? fmt::format("{}0{}", digits.substr(0, point), digits.substr(point)) : digits;
}

std::string_view without_full_stop(std::string_view spaced) {
  for (const std::string_view stop : {" . ", " 。 "}) {
    if (spaced.size() > stop.size() && spaced.ends_with(stop)) spaced.remove_suffix(stop.size() - 1);
  }
  return spaced;
}

}  // namespace

Words::Words(std::string_view text) : spaced_(" "), with_zeros_(" ") {
  static const Regex pattern = word_pattern();
  pattern.split(fold_with_signs(text), [&](std::string_view word, bool is_match) {
    if (!is_match) return;
    if (word == "–") word = "-";  // Only here, since a dash before a number is no minus.
    const bool is_numeral = is_folded_number(word);
    spaced_ += (is_numeral ? plain_number(word, /*keep_zeros=*/false) : std::string(word)) + ' ';
    with_zeros_ += (is_numeral ? plain_number(word, /*keep_zeros=*/true) : std::string(word)) + ' ';
  });
}

bool Words::hold(std::string_view phrase) const {
  static const Regex spaced_thousands(R"(^-?[0-9]{1,3}( [0-9]{3}){1,30}(\.[0-9]+)?$)");
  if (const std::string folded = fold_text(phrase);
      is_all(spaced_thousands, folded) && hold(replace_all(folded, " ", "")))
    return true;
  const Words own(phrase);
  const std::string_view wanted = without_full_stop(own.with_zeros_);
  return wanted != " " && contains(own.with_zeros_ == own.spaced_ ? spaced_ : with_zeros_, wanted);
}

bool Words::are(std::string_view phrase) const {
  return spaced_ != " " && without_full_stop(spaced_) == without_full_stop(Words(phrase).spaced_);
}

bool is_number(std::string_view text) { return is_folded_number(fold_with_signs(text)); }

bool is_all(const Regex& pattern, std::string_view text) {
  bool whole = false;
  pattern.split(text, [&](std::string_view piece, bool is_match) { whole = is_match && piece.size() == text.size(); });
  return whole;
}

}  // namespace kvpress::detail
