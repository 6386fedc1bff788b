#include "grading/graders.hpp"

#include <algorithm>
#include <cctype>

#include "grading/conclusion.hpp"
#include "grading/math/compare.hpp"
#include "grading/patterns.hpp"
#include "grading/worded_values.hpp"
#include "text/unicode.hpp"

namespace kvpress::detail {
namespace {

std::string without_markdown(std::string_view text) {
  // Between two operands, stars multiply or raise.
  static const Regex emphasis(R"((?<![\w)*])\*{1,3}(?=[^\s*])|(?<=[^\s*])\*{1,3}(?![\w(*])|`|__|^[#>:]{1,6}\ )");
  return std::string(trim(replaced(emphasis, text, "")));
}

/// An en dash or a word may stand for the sign of a number.
std::string with_minus_signs(std::string_view text) {
  static const Regex sign(R"((?imx) (?: (?<![\w)%]) – | (?<![\w-]) negative\  | (?<=^|\bis\ |:\ |\{) minus\  )
                                    (?= (?:\}\ ?)? [*$]{0,3} (?: \.?[0-9] | [π√] | \\(?:d?frac|sqrt|pi) ) ))");
  return replaced(sign, text, "-");
}

/// Up to the end of the sentence, or to where it starts to give reasons.
std::string_view first_clause(std::string_view line) {
  static const Regex end(R"((?ix) (?<![ap]\.m) [.!](?:\s|$) | ;\ [a-z]{2} | (?<=[0-9]),\ (?!and|or)[a-z]{3,}\s
      | ,?\ (?:because|since|as(?!\ many|\ much)|which|so|but|where|when|if|i\.e\.)\b
      | \ \((?=[a-z]{3}|[^()]{0,80}(?:=|[a-z]{3}\ )) | [0-9](?:\ [a-z]{4,12})? \K \ \((?=[0-9$])   # an aside
      | \ ?— | \ [-–]\ (?=[a-z]{4}) | \ step\ [0-9] )");
  return trim(before(first_match(end, line), line));
}

/// Runs of mathematics in prose: whatever has no word in it.
std::vector<std::string_view> formulas_in(std::string_view line) {
  static const Regex run(R"((?x)
      (?: \\\(.{1,300}?\\\) | (?<!\S)\$[a-zA-Z\\][^$]{0,300}\$                   # marked as mathematics
        | \\(?:text|mbox|mathrm|begin|end)[a-z]{0,2}\{[^{}]{0,100}\} | \\[a-zA-Z]++ | \\.
        | (?<![a-zA-Z]) (?:sqrt|pi|sin|cos|tan|log|ln) (?![a-zA-Z])
        | (?<=[0-9])\ (?:thousand|million|billion|percent)\b
        | (?<=[0-9$)},])\ (?:and|(?<!,\ )or)\ (?=[-$\\(0-9]|[a-z]\ ?[=<>])       # between the items of a list
        | (?<![a-zA-Z'’]) [a-zA-Z] (?![a-zA-Z'’]|\.[eg]\.)                       # a variable
        | (?<=[0-9^{]) [a-zA-Z]{2} (?![a-zA-Z]) (?<!st|nd|rd|th)                 # the xy of 2xy
        | \.(?=[0-9]) | (?<=[0-9]):(?=[0-9]) | (?<=[0-9)])!
        | [-+*/^_=<>(){}\[\]|,&%$0-9\ −×·÷π∞√≤≥±∪∈≈°²³½¼¾] )++)");
  static const Regex substance(R"([0-9π∞½¼¾]|\\(?![()\[\]])|\bpi\b|\$[a-zA-Z]|[a-z]\ ?[-+^/]\ ?[a-z])");
  static const Regex loose_start(R"(^([\ ,*/^_=)\]}>≈]|-\ |\\approx|[aAI]\ (?=[0-9$]))++)");
  static const Regex loose_end(R"(((?<!\\)[(\[]|[\ ,]|(?<=\ )[aAI]){1,20}$|-$)");
  static const Regex suffix(R"(^([/^_²³]|[0-9]++[a-zA-Z]?[ ,)]*+$))");
  std::vector<std::string_view> formulas;
  for (std::string_view formula : matches(run, line)) {
    // The end of a word, as in kg/m^2 or HbA1c, is no formula.
    const std::string_view lead = before(formula, line);
    if (!lead.empty() && std::isalpha(static_cast<unsigned char>(lead.back())) != 0 && has_match(suffix, formula))
      continue;
    formula = after(first_match(loose_start, formula), formula);
    formula = before(first_match(loose_end, formula), formula);
    if (has_match(substance, formula)) formulas.push_back(formula);
  }
  return formulas;
}

const Regex& number_pattern() {
  static const Regex number(
      R"((?x) ((?<![\w)])[-−]\$?)? ( [0-9]{1,3}(,[0-9]{3}){1,9}(?![0-9]) | [0-9]++ | (?=\.[0-9]) )
              (\.[0-9]++)? (/[0-9]++(?![0-9/]))? %? )");
  return number;
}

/// Numbers and formulas.
class Formulas : public ValueKind {
 public:
  std::vector<std::string_view> mentions(std::string_view text) const override { return formulas_in(text); }
  std::vector<std::string_view> atoms(std::string_view text) const override { return matches(number_pattern(), text); }

  /// The formula if it can be read, else its right side, else its last number.
  std::string value_of(std::string_view formula) const override {
    static const Regex before_attribute(R"([0-9]\K \$?[0-9]{1,2}$)");  // 3 5-dollar bills
    formula = before(first_match(before_attribute, formula), formula);
    if (is_bound(formula)) return std::string(formula);
    const std::string_view right_side = formula.substr(formula.rfind('=') + 1);
    for (const std::string_view candidate : {formula, right_side}) {
      if (math::is_readable(candidate)) return std::string(candidate);
    }
    return std::string(formula.find('\\') == formula.npos ? last_match(number_pattern(), formula) : formula);
  }

  bool are_same(std::string_view one, std::string_view other) const override {
    return math::is_same_answer(one, other) || math::is_same_answer(other, one);
  }
};

/// The value that a statement begins with, as in "18 dollars for 3 eggs". Empty if that only starts a calculation.
std::string leading_value(std::string_view statement) {
  static const Regex filler(R"((?i)^((about|approximately|exactly|at|in total,?|a total of|either|\(?[A-J]\)) )*$)");
  static const Regex equality(R"(=|\ (is|equals)(?=\ [-$\\0-9]))");
  const std::string_view clause = first_clause(statement);
  const std::vector<std::string_view> formulas = formulas_in(clause);
  if (formulas.empty() || has_match(equality, after(formulas[0], clause))) return "";
  const std::string_view lead = before(formulas[0], clause);
  if (leaves_open(after(formulas[0], statement))) return "";
  return lead.empty() || has_match(filler, lead) ? Formulas().value_of(formulas[0]) : "";
}

/// "1. Add them" starts a list. "45. Add them" does so only if 46 follows.
bool opens_with_list(std::string_view text) {
  static const Regex marker(R"(^[#*(\ ]{0,8}\K[0-9]{1,3}(?=[.):]\**\ +\S))");
  const std::string_view digits = first_match(marker, text);
  if (digits.empty()) return false;
  const int number = std::stoi(std::string(digits));
  const auto has_item = [&](int item) { return text.find("\n" + std::to_string(item) + ". ") != text.npos; };
  return number == 1 || (has_item(number + 1) && !has_item(number));
}

class ValueReader : public AnswerReader {
 public:
  explicit ValueReader(std::string_view question) : question_(question) {}

  Opening opening(std::string_view text) const override {
    static const Regex short_unit(R"(^\ ?[\p{L}/²³]{0,20}$)");
    static const Regex long_unit(R"(^(\ [\p{L}/²³]{1,20}){1,3}$)");
    static const Regex compound_unit(
        R"(^\ \p{L}{1,20}\ ((of|per|an?|in|each|every)\ \p{L}{1,20}|left|total|altogether)$)");
    static const Regex roughly(R"((?i)^(about|approximately|exactly)\ )");
    static const Regex ends_answer(R"((?i)^([.!]|,?\ (because|since|step)\b))");
    static const Regex ends_paragraph(R"(^\n\ *\n)");
    static const Regex calculation(
        R"([0-9)]\ ?[+*×÷]\ ?\$?[0-9(]|[0-9]\ [-/x]\ \$?[0-9]|[0-9].*=|\\(times|cdot|div)|^-\ |:$)");
    if (opens_with_list(text)) return {};
    const std::string line = without_markdown(first_line(text));
    const std::string_view clause = first_clause(after(first_match(roughly, line), line));
    const std::vector<std::string_view> formulas = formulas_in(clause);
    if (formulas.empty() || !before(formulas[0], clause).empty() || has_match(calculation, clause)) return {};
    // "x = 3" may be the first line of the working.
    const std::string_view rest = after(first_line(text), text);
    if (clause.find('=') != clause.npos && rest.find('=') != rest.npos) return {};

    const std::string_view unit = after(formulas[0], clause);
    const bool stands_alone = has_match(ends_paragraph, rest) && clause.size() + 1 >= line.size();
    const bool has_short_unit = unit.empty() || has_match(short_unit, unit);
    const bool has_long_unit = has_match(compound_unit, unit) || (stands_alone && has_match(long_unit, unit));
    if (!(has_short_unit || has_long_unit) || !math::is_readable(formulas[0])) return {};
    if (leaves_open(after(formulas[0], line))) return {};
    const std::string_view sequel = after(clause, line);
    return {.answer = std::string(formulas[0]),
            .is_bare = has_short_unit && (sequel.empty() || has_match(ends_answer, sequel))};
  }

  Finding stated(std::string_view line) const override {
    const std::string plain = without_markdown(line);
    if (first_clause(plain).ends_with(':')) return {};
    const std::string emphasized = emphasized_value(line);
    return emphasized.empty() ? in_first_sentence(plain) : Finding::of(emphasized);
  }

  Finding headline(std::string_view line) const override {
    return opens_with_list(line) ? Finding() : in_first_sentence(without_markdown(line));
  }

  bool are_same(std::string_view one, std::string_view other) const override { return kind_.are_same(one, other); }

  Finding concluded(std::string_view text) const override {
    static const Regex no_answer(R"((?imx) ^\#{1,6}\ (?!.{0,20}(?:check|verif)) (?=.{0,100}[a-z]{3}).*   # a heading
        | ^[*(\ ]{0,8} [0-9]{1,3} [.):] \**\ (?=\ {0,8}\S)                              # the number of a list's item
        | \b(?:steps?|(?<!which\ |that\ )case|part|question|problem|method)\ \#?[0-9]++
        | \b(?:let\ me\ know|feel\ free\ to|hope\ (?:this|that|it)\ helps)\b [^.!\n]*+      # a farewell
        | <<[^<>]{0,200}>>                                                              # GSM8K's notes for a calculator
        | \\(?:begin|end)\{(?:align|equation|gather)[a-z]{0,4}\*?\} | &(?=\ ?=) )");
    static const Regex line_with_value(R"((?m)^(?=.*?(?:[0-9π]|\\[a-z])).+)");
    const std::string plain = replaced(no_answer, text, "");
    static const Regex check(R"((?i)\b(check|verif))");
    const std::string_view line = ending_of(last_match(line_with_value, plain));
    const std::string emphasized = has_match(check, line) ? "" : emphasized_value(line);
    return emphasized.empty() ? concluding_value(without_markdown(plain), question_, kind_) : Finding::of(emphasized);
  }

 private:
  Finding in_first_sentence(std::string_view line) const {
    static const Regex stop(R"((?<![ap]\.m|\bMr|\bMrs|\bMs|\bDr)[.!](\s|$)|(?i: step [0-9]))");
    if (const std::string value = leading_value(line); !value.empty()) return Finding::of(value);
    return value_in_sentence(before(first_match(stop, line), line), question_, kind_);
  }

  /// The one value in bold.
  static std::string emphasized_value(std::string_view line) {
    static const Regex bold(R"((?<![\w)-])\*\*[^*]{1,100}\*\*)");
    static const Regex limit(R"(\bthan \z)");
    const std::vector<std::string_view> spans = matches(bold, line);
    if (spans.size() != 1 || has_match(limit, before(spans[0], line)) || leaves_open(after(spans[0], line))) return "";
    const std::string contents = without_markdown(spans[0]);
    const std::vector<std::string_view> formulas = formulas_in(contents);
    return formulas.size() == 1 && before(formulas[0], contents).empty() ? Formulas().value_of(formulas[0]) : "";
  }

  static std::string_view ending_of(std::string_view line) {
    constexpr size_t max_size = 2000;
    if (line.size() <= max_size) return line;
    const size_t space = line.find(' ', line.size() - max_size);
    return space == line.npos ? "" : line.substr(space);
  }

  std::string_view question_;
  Formulas kind_;
};

class WordsReader : public AnswerReader {
 public:
  Opening opening(std::string_view text) const override {
    static const Regex few_words(R"(^\p{L}{1,30}(?=,|$)|^\p{L}{1,30}\ \p{L}{1,30}$)");
    static const Regex preamble(R"((?i)^(solution|explanation|reasoning|(final\ )?answer|okay|sure)$)");
    const std::string line = without_markdown(first_line(text));
    const std::string_view words = first_match(few_words, first_clause(line));
    if (words.empty() || has_match(preamble, words)) return {};
    return {.answer = std::string(words), .is_bare = after(words, line).size() <= 1};
  }
  Finding stated(std::string_view line) const override { return Finding::of(first_clause(without_markdown(line))); }
  Finding concluded(std::string_view text) const override {
    return text == first_line(text) ? stated(text) : Finding();
  }
};

/// "1/2 or 0.5" is one.
Finding alternatives_in(const std::string& answer) {
  static const Regex separator(R"(,? or )");
  Finding found;
  separator.split(answer, [&](std::string_view piece, bool is_separator) {
    if (!is_separator) found.add(piece, Formulas());
  });
  return found;
}

}  // namespace

Finding final_value(const Reply& reply, bool one_value) {
  const std::string question = with_digits(searchable(reply.question));
  const std::string text = with_minus_signs(with_values_in_symbols(searchable(reply.text), question, Formulas()));
  Finding found = find_answer({.text = text, .is_student = reply.is_student, .is_cut_off = reply.is_cut_off},
                              ValueReader(question));
  if (!one_value || !last_boxes(text).empty()) return found;
  Finding alternatives = alternatives_in(found.answer());
  return alternatives.is_undecided() ? alternatives : found;
}

Finding final_words(const Reply& reply) { return find_answer(reply, WordsReader()); }

}  // namespace kvpress::detail
