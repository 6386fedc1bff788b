#include "grading/final_answer.hpp"

#include <algorithm>
#include <cctype>

#include "grading/math/compare.hpp"
#include "grading/patterns.hpp"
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
      | ,?\ (?:because|since|as|which|so|but|where|when|if|i\.e\.)\b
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
        | (?<![a-zA-Z'’]) [a-zA-Z] (?![a-zA-Z'’])                                # a variable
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

/// The formula if it can be read, else its right side, else its last number.
std::string value_of(std::string_view formula) {
  const std::string_view right_side = formula.substr(formula.rfind('=') + 1);
  for (const std::string_view candidate : {formula, right_side}) {
    if (math::is_readable(candidate)) return std::string(candidate);
  }
  return std::string(formula.find('\\') == formula.npos ? last_match(number_pattern(), formula) : formula);
}

/// The result of a calculation if the clause has one, else its first value.
std::string value_in_clause(std::string_view clause) {
  const std::vector<std::string_view> formulas = formulas_in(clause);
  if (formulas.empty()) return "";
  static const Regex equality(R"(=|\ (is|equals)(?=\ [-$\\0-9]))");
  const size_t equals = before(last_match(equality, clause), clause).size();
  const auto result = std::ranges::find_if(formulas, [&](std::string_view formula) {
    return equals == clause.size() || before(formula, clause).size() + formula.size() > equals;
  });
  return result == formulas.end() ? "" : value_of(*result);
}

/// The words that set the scene for an answer, as in "After 3 weeks, she has 18" or "In 2 days Janet earns 18".
std::string_view lead_in(std::string_view sentence) {
  static const Regex phrase(R"((?ix)
      (?(DEFINE) (?<preposition> (?:after|at|before|by|during|for|from|in|on|out\ of|over|with|within) \b )
                 (?<conjunction> (?:and|as|because|but|if|or|since|so|when|which) \b ) )
      ^ (?: (?:so|thus|therefore),?\ )?
      (?: (?: (?&preposition) | if | when | since | given ) \ (?!total|all\b|least|most)
          (?: [^.] | \.[0-9] ){1,80}? ,\ (?!(?&conjunction))
        | (?: (?&preposition)\ (?:the\ )? | (?:each\ of\ )?the\ ) \$?[0-9][0-9.,]{0,20} \ [a-z]{1,20} \s
          (?!(?&conjunction)|(?&preposition)) (?=[a-z]) ))");
  return first_match(phrase, sentence);
}

/// The value of a sentence's main clause, or else the one in its lead-in: "After 18 days, she is done."
std::string value_in_sentence(std::string_view sentence) {
  const std::string value = value_in_clause(first_clause(after(lead_in(sentence), sentence)));
  return value.empty() ? value_in_clause(first_clause(sentence)) : value;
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
    const std::string_view sequel = after(clause, line);
    return {.answer = std::string(formulas[0]),
            .is_bare = has_short_unit && (sequel.empty() || has_match(ends_answer, sequel))};
  }

  std::string stated(std::string_view line) const override {
    const std::string emphasized = emphasized_value(line);
    const std::string plain = without_markdown(line);
    if (first_clause(plain).ends_with(':')) return "";
    return emphasized.empty() ? value_in_sentence(plain) : emphasized;
  }

  std::string headline(std::string_view line) const override {
    return opens_with_list(line) ? "" : value_in_sentence(without_markdown(line));
  }

  std::string concluded(std::string_view text) const override {
    static const Regex no_answer(R"((?imx) ^\#{1,6}\ (?=.{0,100}[a-z]{3}).*              # a heading
        | ^[*(\ ]{0,8} [0-9]{1,3} [.):] \**\ (?=\ {0,8}\S)                              # the number of a list's item
        | \b(?:steps?|case|part|question|problem|method)\ \#?[0-9]++
        | <<[^<>]{0,200}>>                                                              # GSM8K's notes for a calculator
        | \\(?:begin|end)\{(?:align|equation|gather)[a-z]{0,4}\*?\} | &(?=\ ?=) )");
    static const Regex line_with_value(R"((?m)^(?=.*?(?:[0-9π]|\\[a-z])).+)");
    const std::string plain = replaced(no_answer, text, "");
    const std::string_view last_line = last_match(line_with_value, plain);
    const std::string_view line = last_line.empty() ? first_line(plain) : ending_of(last_line);
    if (std::string emphasized = emphasized_value(line); !emphasized.empty()) return emphasized;
    const std::string bare = without_markdown(line);
    const std::vector<std::string_view> formulas = formulas_in(bare);
    return formulas.empty() ? "" : value_of(formulas.back());
  }

 private:
  /// The one value in bold.
  static std::string emphasized_value(std::string_view line) {
    static const Regex bold(R"((?<![\w)-])\*\*[^*]{1,100}\*\*)");
    const std::vector<std::string_view> spans = matches(bold, line);
    if (spans.size() != 1) return "";
    const std::string contents = without_markdown(spans[0]);
    const std::vector<std::string_view> formulas = formulas_in(contents);
    return formulas.size() == 1 && before(formulas[0], contents).empty() ? value_of(formulas[0]) : "";
  }

  static std::string_view ending_of(std::string_view line) {
    constexpr size_t max_size = 2000;
    if (line.size() <= max_size) return line;
    const size_t space = line.find(' ', line.size() - max_size);
    return space == line.npos ? "" : line.substr(space);
  }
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
  std::string stated(std::string_view line) const override { return std::string(first_clause(without_markdown(line))); }
  std::string concluded(std::string_view text) const override { return text == first_line(text) ? stated(text) : ""; }
};

}  // namespace

std::string final_value(const Reply& reply) {
  const std::string text = with_minus_signs(searchable(reply.text));
  return find_answer({.text = text, .is_student = reply.is_student, .is_cut_off = reply.is_cut_off}, ValueReader());
}

std::string final_words(const Reply& reply) { return find_answer(reply, WordsReader()); }

}  // namespace kvpress::detail
