#include "grading/graders.hpp"

#include <algorithm>

#include "grading/patterns.hpp"
#include "text/unicode.hpp"

namespace kvpress::detail {
namespace {

/// Not a letter, but an answer all the same: the search ends with it.
constexpr std::string_view several = "several";

std::string without_markup(std::string_view line) {
  static const Regex markup(R"(\\[a-z]{2,12}|\\[()\[\]\ ,;]|[*_`${}"“”\#])");
  return std::string(trim(replaced(markup, first_line(line), "")));
}

/// The letter that a text starts with, unless it is a word or an initial: "A patient", "E. coli", "U.S."
std::string leading_letter(std::string_view text) {
  static const Regex letter(R"((?x) ^(?i:either\ )? (?i:(?:option|choice|letter):?\ )?
      (?: [(\[] \K [A-Za-j] (?=[)\]])
        | \K [a-j] (?=[.)]?$)
        | \K [A-Z] (?= $ | [):,;] | \ [-–—(] | /[A-Z]\b
                     | \ (?:because|since|as|and|or|is\ (?:the\ )?(?:correct|best|right))\b
                     | \. (?! [A-Z]\. | \ ?(?:coli|diff|pylori|aureus|albicans|pneumoniae|influenzae|fragilis) ) ) ))");
  static const Regex second_letter(R"(^[)\]]?(,\ ?|/|,?\ (and|or)\ )[(\[]?(?!I\ )[A-Z]([)\].,]|$|\ (and|or|are)\b))");
  static const Regex dismissal(R"(^[)\]]?\ is\ (not|wrong|incorrect|false|unlikely))");
  const std::string_view found = first_match(letter, text);
  if (found.empty() || has_match(dismissal, after(found, text))) return "";
  return has_match(second_letter, after(found, text)) ? std::string(several) : to_upper(found);
}

/// The letter that a text names as an option, if it names only one.
std::string only_letter(std::string_view text) {
  // Letters after J are more often symbols, as in "the pressure (P)".
  static const Regex label(R"((?x) (?<![\w)])\( \K [A-J] (?=\)) | \b(?i:option|choice)\ \K [A-Z] \b
                                 | \b(?:is|be|choose|pick)\ \K [A-J] (?=\.?$|\)) )");
  const std::vector<std::string_view> letters = matches(label, text);
  const bool is_one = !letters.empty() && std::ranges::count(letters, letters[0]) == std::ssize(letters);
  return is_one ? std::string(letters[0]) : "";
}

/// The letters of "A or B", where that is what the text offers.
Finding alternative_letters(std::string_view text) {
  static const Regex offer(R"((?x) (?: ^ | \b(?:is|be|[Ee]ither)\ ) (?:[Oo]ption\ )?
                                   \K \(?[A-J]\)? (?: ,?\ or\ (?:option\ )? \(?[A-J]\)? ){1,4} (?=[.,]|$))");
  static const Regex letter("[A-J]");
  const std::vector<std::string_view> letters = matches(letter, first_match(offer, text));
  return {{letters.begin(), letters.end()}};
}

/// The letters that a reply ends by holding possible, as in "Or maybe C" and "C is also correct".
std::vector<std::string> hedged_letters(std::string_view text) {
  static const Regex hedged(R"((?x)
      (?i: \b(?: maybe | perhaps | possibly | alternatively | if\ not,?\ then
           | (?:could|might|may)\ (?:also\ |well\ |instead\ )?be )
         | (?:^|[.?]\ |\() or )
      ,?\ (?:it\ is\ |it's\ |else\ )? (?:(?i:option|choice)\ )? \(? \K [A-J]
      (?= [.,;?)] | $ | \ (?:too|as\ well|instead|if|or)\b )
      | \b [A-J] (?= \)?\ (?: (?:is|seems)\ (?:also|equally|just\ as)\ (?:correct|right|likely|possible|plausible|valid)
                          | is\ (?:possible|correct|plausible)\ (?:too|as\ well)
                          | (?:could|might|may)\ (?:also\ be|be\ (?:correct|right)) ) ))");
  static const Regex decision(R"((?x) \b[B-HJ]\b | \bA\b(?!\ [a-z]) | \b(?:but|however|no|unlikely|less|ruled)\b
                                    | \bnot\b(?!\ (?:sure|certain)))");
  const std::string line = without_markup(text.substr(text.rfind('\n') + 1));
  const std::vector<std::string_view> letters = matches(hedged, line);
  if (letters.empty() || has_match(decision, after(letters.back(), line))) return {};
  return {letters.begin(), letters.end()};
}

class ChoiceReader : public AnswerReader {
 public:
  std::string boxed(std::string_view contents) const override { return stated_letter(contents); }

  Opening opening(std::string_view text) const override {
    // A reply that goes through the options starts with A, and has B and no other A on later lines.
    static const Regex later_a(R"(\n[-*(\ ]{0,6}(Option\ )?A[.):])");
    static const Regex later_b(R"(\n[-*(\ ]{0,6}(Option\ )?B[.):])");
    static const Regex small_label(R"(^[(\[][a-z])");
    static const Regex letter_alone(
        R"((?i)^((option|choice|letter):?\ )?[(\[]?[a-z][)\]]?(\.?$|[.,]?\ (because|since|step\ 1)\b))");
    const std::string line = without_markup(text);
    const std::string letter = leading_letter(line);
    const bool is_review = letter == "A" && line.size() > 4 && has_match(later_b, text) && !has_match(later_a, text);
    const bool is_part_of_question = line.size() > 4 && has_match(small_label, line);
    if (letter.empty() || letter == several || is_review || is_part_of_question) return {};
    return {.answer = letter, .is_bare = has_match(letter_alone, line)};
  }

  Finding stated(std::string_view line) const override {
    const std::string letter = stated_letter(line);
    const Finding offered = letter == several ? alternative_letters(without_markup(line)) : Finding();
    return offered.empty() ? Finding::of(letter) : offered;
  }

  Finding concluded(std::string_view text) const override {
    const Finding offered = alternative_letters(without_markup(text.substr(text.rfind('\n') + 1)));
    const std::string letter = concluded_letter(text);
    const bool is_open = letter.empty() || std::ranges::count(offered.candidates, letter) > 0;
    return is_open && !offered.empty() && !has_match(verdict_pattern(), text) ? offered : Finding::of(letter);
  }

 private:
  static const Regex& verdict_pattern() {
    static const Regex verdict(R"(\b[A-Z](?=\)?\**\ is\ (the\ )?(correct|best|right)\b))");
    return verdict;
  }

  static std::string stated_letter(std::string_view line) {
    // After "the answer is", only A and I can be words.
    static const Regex before_words(R"(^[B-HJ](?=\ (?!cell|lymph)))");
    // As words, they are seldom followed by a capital: "A Gout", but "A fever", "A CT scan" and "A Gram-negative rod".
    static const Regex before_name(R"(^[AI](?=\ \p{Lu}\p{Ll}++(?!-)))");
    static const Regex sentence_end(R"(\.\ )");
    const std::string plain = without_markup(line);
    if (std::string letter = leading_letter(plain); !letter.empty()) return letter;
    if (has_match(before_words, plain)) return plain.substr(0, 1);
    const std::string named = only_letter(before(first_match(sentence_end, plain), plain));
    return named.empty() ? std::string(first_match(before_name, plain)) : named;
  }

  std::string concluded_letter(std::string_view text) const {
    static const Regex sentence(R"([^\n.]++(\.(?!\s)[^\n.]*+){0,20})");
    static const Regex denial(R"((?i)\b(not|wrong|incorrect|unlikely|ruled? out)\b|n't\b)");
    static const Regex list_item(R"((?m)^[-*(\ ]{0,6}(Option\ )?[A-Z][.):])");
    if (const std::string_view letter = last_match(verdict_pattern(), text); !letter.empty())
      return std::string(letter);
    const bool has_list = matches(list_item, text).size() > 1;
    const std::string_view last_line = text.substr(text.rfind('\n') + 1);
    std::string letter = has_list && last_line.size() > 4 ? "" : opening(last_line).answer;
    if (!letter.empty()) return letter;

    for (const std::string_view part : matches(sentence, text)) {
      const std::string named = has_match(denial, part) ? "" : only_letter(without_markup(part));
      if (!named.empty() && !(has_list && has_match(list_item, part))) letter = named;
    }
    return letter;
  }
};

}  // namespace

Finding choice_in(const Reply& reply) {
  Finding letters = find_answer(reply, ChoiceReader());
  std::erase_if(letters.candidates, [](const std::string& letter) { return letter.size() != 1; });
  const std::string text = searchable(reply.text);
  if (letters.empty() || reply.is_cut_off || !last_boxes(text).empty()) return letters;
  for (const std::string& letter : hedged_letters(trim(text))) {
    if (std::ranges::count(letters.candidates, letter) == 0) letters.candidates.push_back(letter);
  }
  return letters;
}

}  // namespace kvpress::detail
