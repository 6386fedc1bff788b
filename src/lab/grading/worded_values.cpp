#include "grading/worded_values.hpp"

#include <algorithm>
#include <array>
#include <utility>

#include "grading/patterns.hpp"
#include "text/unicode.hpp"

namespace kvpress::detail {
namespace {

/// Keeps the time linear for a reply that repeats itself without end.
constexpr size_t max_prose_size = 2000;

std::string with_operators(std::string text) {
  struct Spelling {
    Regex words;
    std::string_view symbol;
  };
  static const std::array<Spelling, 14> spellings{{
      {Regex(R"((?<=[0-9]) squared\b(?! (?:units?|[a-z]*met(?:er|re)s?|inch|feet|[ck]?m\b)))"), "^2"},
      {Regex(R"((?<=[0-9]) cubed\b)"), "^3"},
      {Regex(R"((?<=[0-9]) factorial\b)"), "!"},
      {Regex(R"((?<=[0-9]) (raised )?to the power (of )?(?=[0-9]))"), "^"},
      {Regex(R"((?<=[0-9]) plus (?=[0-9]))"), " + "},
      {Regex(R"((?<=[0-9]) minus (?=[0-9]))"), " - "},
      {Regex(R"((?<=[0-9]) (times|multiplied by) (?=[0-9]))"), " * "},
      {Regex(R"((?<=[0-9]) (divided by (?=[0-9])|over (?=[0-9]++(?! [a-z]))))"), " / "},
      {Regex(R"((?i)\b(the )?square root of (?=[0-9]))"), "√"},
      {Regex(R"((?<=\bis )(twice|double) (?=[0-9]))"), "2 * "},
      {Regex(R"((?<=[0-9]) and a half\b)"), ".5"},
      {Regex(R"((?<=[0-9]) halves(?=\.|$))"), "/2"},
      {Regex(R"((?<=\bis )half of (?=[0-9]))"), "1/2 * "},
      {Regex(R"((?<=\bis )> ?(?=[0-9]))"),
       "more than "},  // At the start of an answer, the sign would be a quotation's.
  }};
  for (const Spelling& spelling : spellings) text = replaced(spelling.words, text, spelling.symbol);
  return text;
}

/// Reads a reply's sentences in their order.
class WordedValues {
 public:
  WordedValues(std::string_view question, const ValueKind& kind)
      : kind_(kind), givens_(kind.atoms(question)), noun_(counted_noun(question)) {}

  std::string in_digits(std::string_view sentence) {
    static const Regex label(R"((?i)\b(step|case|part|question|problem|method) #?[0-9]++|^\W{0,8}[0-9]{1,3}[.):]\** )");
    static const Regex statement(R"((?i)\banswer\W{0,2}( is\b|:)|\banswer\W*$|####)");
    if (sentence.size() > max_prose_size) return std::string(sentence);
    const std::string prose = replaced(label, sentence, "");
    const std::string all_digits = with_digits(prose);
    const bool has_cue = has_match(statement, prose);
    const bool is_heading = has_cue && trim(prose).size() < 30 && kind_.atoms(all_digits).empty();
    const bool follows_cue = std::exchange(awaits_answer_, is_heading);
    std::string result(sentence);
    if (all_digits != prose) {
      const Setting setting = setting_of(prose, all_digits, follows_cue || has_cue);
      result = with_digits(sentence, [&](std::string_view words) { return counts(words, sentence, setting); });
    }
    if (!kind_.atoms(prose).empty()) last_with_digits_ = prose;
    return result;
  }

 private:
  struct Setting {
    bool has_digits = false;      ///< In its main clause
    bool has_new_digits = false;  ///< Of those, some that the problem does not give
    bool is_statement = false;
    bool follows_result = false;  ///< An earlier sentence has a result in digits.
    bool goes_on = false;         ///< It concludes, or the earlier sentence was only a calculation.
  };

  bool is_new(std::string_view value) const {
    return std::ranges::none_of(givens_, [&](std::string_view given) { return kind_.are_same(value, given); });
  }

  Setting setting_of(std::string_view prose, std::string_view all_digits, bool is_statement) const {
    static const Regex calculation(R"([0-9] ?[-+*/×÷x] ?\$?[0-9][^=]*=)");
    static const Regex remark(R"(^\W*(An?|Every|I|Note|Remember|Recall|(This|That|It) took)\b)");
    Setting setting{.is_statement = is_statement};
    const std::vector<std::string_view> digits = kind_.atoms(prose);
    for (const std::string& value : main_clause_values(all_digits, kind_)) {
      if (std::ranges::none_of(digits, [&](std::string_view number) { return contains(value, number); })) continue;
      setting.has_digits = true;
      setting.has_new_digits = setting.has_new_digits || is_new(value);
    }
    const std::string earlier = value_in_sentence(last_with_digits_, "", kind_).answer();
    const bool was_concluded = is_conclusion(last_with_digits_);
    setting.follows_result = !earlier.empty() && (was_concluded || is_new(earlier));
    const bool was_working = !was_concluded && has_match(calculation, last_with_digits_);
    setting.goes_on = is_conclusion(prose) || (was_working && !has_match(remark, prose));
    return setting;
  }

  bool counts(std::string_view words, std::string_view sentence, const Setting& setting) const {
    static const Regex before_value(
        R"((?ix) (?: (?<!there\ |there's\ )\b(?:is|are|be|equals|or|has|gets?|leaves|gives|makes)
                                                 \ (?:negative\ |minus\ )? | [={]\ ?) \**\z)");
    static const Regex before_operand(R"(\b(plus|minus|times|divided by|over|power of|root of) \z)");
    static const Regex after_value(R"((?x) ^[*$}]*+ (?: \W*\z | [,;(] | \ \(
        | \ (?:or|now|because|since|as|if|squared|cubed|factorial|plus|minus|times\ [0-9]|divided)\b ))");
    static const Regex about_reply(
        R"((?x) ^(\ [a-z]++)? \ (?:step|way|method|approach|question|solution|answer|check|decimal|thing)(?:e?s)?\b)");
    static const Regex total(R"(^( [a-z]++){0,2} (left|remain(s|ing)?|in (total|all)|altogether)\b)");
    static const Regex plan(R"((?i)\b(I|we|let|here|steps)\b|:\s*\z)");
    static const Regex cue(R"((?i)\banswer( is|:)[*: ]*\z)");
    static const Regex without_verb(R"(^ [a-z]++ (in|for|per|from|at|after|over)\b(?! \$))");
    static const Regex letter(R"(\p{L})");
    const std::string_view lead = before(words, sentence);
    const std::string_view sequel = after(words, sentence);
    const bool has_noun = !has_match(after_value, sequel);
    const bool is_article = has_noun && to_lower(words) == "one";
    if (!has_noun && (has_match(before_value, lead) || !has_match(letter, lead))) return true;
    if (has_match(before_operand, lead) && !has_noun) return true;
    if (has_match(cue, lead) && has_match(without_verb, sequel)) return true;

    const bool is_asked = leads_with(sequel, noun_);
    if (is_asked && !is_article) return true;
    if (setting.has_digits) return !is_article && !setting.has_new_digits && !has_match(about_reply, sequel);
    if (is_asked || setting.is_statement || (!has_noun && to_lower(words) != "one")) return true;
    if (has_match(about_reply, sequel)) return last_with_digits_.empty() && !has_match(plan, sentence);
    return !setting.follows_result || has_match(total, sequel) || (setting.goes_on && !is_article);
  }

  const ValueKind& kind_;
  std::vector<std::string_view> givens_;
  std::string noun_;
  std::string last_with_digits_;
  bool awaits_answer_ = false;  ///< The sentence before was a heading such as "Final answer".
};

}  // namespace

std::string with_values_in_symbols(std::string_view reply, std::string_view question, const ValueKind& kind) {
  static const Regex sentence(R"([^\n]+?(?:[.!?]\ |(?=\n)|\z))");
  WordedValues values(question, kind);
  std::string result;
  sentence.split(reply, [&](std::string_view piece, bool is_sentence) {
    result += is_sentence ? values.in_digits(piece) : std::string(piece);
  });
  return with_operators(std::move(result));
}

}  // namespace kvpress::detail
