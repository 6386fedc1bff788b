#include "grading/conclusion.hpp"

#include <algorithm>
#include <ranges>
#include <span>

#include "grading/patterns.hpp"
#include "text/unicode.hpp"

namespace kvpress::detail {
namespace {

// These keep the time linear for a reply that repeats itself without end.
constexpr size_t max_sentence_size = 2000;
constexpr size_t max_mentions = 16;
constexpr size_t max_closing_sentences = 10;

/// Where in its sentence a value stands, the likeliest place for an answer first.
enum class Standing { main_clause, lead_in, aside };

struct Mention {
  std::string value;
  Standing standing;
  std::string_view sequel;  ///< The rest of its clause
  bool is_calculated = false;
};

/// The words that set the scene for an answer, as in "After 3 weeks, she has 18" or "In 2 days Janet earns 18".
std::string_view lead_in(std::string_view sentence) {
  static const Regex phrase(R"((?ix)
      (?(DEFINE) (?<preposition> (?:after|at|before|by|during|for|from|in|on|out\ of|over|with|within) \b )
                 (?<conjunction> (?:and|as|because|but|if|or|since|so|when|which) \b ) )
      ^ (?: (?:so|thus|therefore|hence),?\ )?
      (?: (?: (?&preposition) | if | when | since | because | given | to ) \ (?!total|all\b|least|most)
          (?: (?: [^.] | \.[0-9] ){1,120}? ,\ (?!(?&conjunction))
            | (?: (?!\ (?&conjunction)) [^.,] | [.,][0-9] ){1,120}? \ (?=   # With no comma, up to the subject
                (?: he | she | they | we | you | it | (?:the\ )?[a-z]{2,20}\ (?:must|should|needs|has\ to) ) \ ) )
        | (?: (?&preposition)\ (?:the\ )? | (?:each\ of\ )?the\ ) \$?[0-9][0-9.,]{0,20} \ [a-z]{1,20} \s
          (?!(?&conjunction)|(?&preposition)) (?=[a-z]) ))");
  return first_match(phrase, sentence);
}

bool confirms(std::string_view sentence) {
  static const Regex words(R"((?ix) [✓✔✅] | \\checkmark | \b(?: checks\ out | as\ (?:required|expected|desired|given)
      | as\ (?:stated|the\ problem\ (?:says|states|requires))
      | match(?:es|ing)\ (?:the|our) | which\ (?:matches|works) | is\ (?:indeed\ )?(?:correct|true|right)
      | confirm(?:s|ed|ing) | satisfie[sd] | holds | both\ sides | (?:left|right).hand\ side | LHS )\b )");
  return has_match(words, sentence);
}

/// As in "5, unless tax counts, in which case 7".
bool has_exception(std::string_view sentence) {
  static const Regex exception(R"(^[^.]*([0-9][^.]*\botherwise\b|\b(unless|otherwise)\b[^.]*[0-9]))");
  return has_match(exception, sentence);
}

bool names_variable(std::string_view value) {
  static const Regex assignment(R"(^\W{0,3}[a-zA-Z] ?=)");
  return has_match(assignment, value);
}

/// The sign that the words around a value give it, if they make it a limit. "She needs at least 5 buses" gives a
/// number, but "It is at least 5" does not.
std::string_view bound_sign(std::string_view lead, std::string_view sequel) {
  static const Regex above(R"((?ix) (?: (?<![0-9]\ )\b(?:greater|more|larger|bigger|higher)\ than | \bexceeds
                                      | (?:^|\b(?:is|be|just|slightly|bit|little|well)\ ) (?:over|above) ) \ ? \z)");
  static const Regex below(R"((?ix) (?: (?<![0-9]\ )\b(?:less|fewer|smaller|lower)\ than
                                      | (?:^|\b(?:is|be|just|slightly|bit|little|well)\ ) (?:under|below) ) \ ? \z)");
  static const Regex least(R"((?x) (?: (?:^|\b(?:is|be)\ ) at\ least | than\ or\ equal\ to ) \ \z)");
  static const Regex most(R"((?x) (?: (?:^|\b(?:is|be)\ ) at\ most | \bno\ more\ than ) \ \z)");
  static const Regex or_more(R"(^( [a-z]{1,20})? or (more|greater|higher|above)\W*$)");
  static const Regex or_less(R"(^( [a-z]{1,20})? or (less|fewer|lower|below)\W*$)");
  if (has_match(most, lead) || has_match(or_less, sequel) || lead.ends_with("less than or equal to ")) return "<= ";
  if (has_match(least, lead) || has_match(or_more, sequel)) return ">= ";
  if (has_match(above, lead)) return "> ";
  return has_match(below, lead) ? "< " : "";
}

/// Leaves out the operands of a calculation, and what is denied.
void add_mentions(std::string_view clause, Standing standing, const ValueKind& kind, std::vector<Mention>& found) {
  static const Regex equality(R"((?x) = | \b(?:is|are|was|be|equals) (?:\ equal\ to)? :?
                                      (?=\ (?:(?:about|approximately|exactly|just|also|indeed)\ )? [-$\\0-9]))");
  static const Regex denial(
      R"((?i)(\b(can)?not|n't|\banything but|(^|\bis )a multiple of|\brather than|\binstead of)( be| equal to)? $)");
  static const Regex whole(R"(\b(out of|of the) $)");
  static const Regex comparison(R"(^ (more|fewer|less) than\b)");
  static const Regex alternative(R"(^( [a-z]{1,20})?,? or\b|^ and )");
  static const Regex operation(R"([0-9][^=]{0,40}?(?:[-+*/×÷]|\ x\ |\\(?:times|cdot|div))\ ?[$(]{0,2}\.?[0-9])");
  const std::vector<std::string_view> mentions = kind.mentions(clause);
  const std::string_view sign = last_match(equality, clause);
  const auto is_operand = [&](std::string_view mention) { return mention.data() + mention.size() <= sign.data(); };
  const bool has_result = !sign.empty() && !mentions.empty() && !is_operand(mentions.back());
  bool is_calculated = has_result && sign == "=" && has_match(operation, before(sign, clause));
  for (const std::string_view mention : std::span(mentions).last(std::min(mentions.size(), max_mentions))) {
    if ((has_result && is_operand(mention)) || has_match(denial, before(mention, clause))) continue;
    const bool is_compared =
        !found.empty() && (has_match(whole, before(mention, clause)) || has_match(comparison, after(mention, clause)));
    const std::string bound(bound_sign(before(mention, clause), after(mention, clause)));
    if (const std::string value = kind.value_of(mention); !value.empty())
      found.push_back({bound + value, is_compared ? Standing::aside : standing, after(mention, clause), is_calculated});
    is_calculated = false;
    if (has_result && !has_match(alternative, after(mention, clause))) standing = Standing::aside;
  }
}

std::vector<Mention> mentions_in(std::string_view sentence, const ValueKind& kind) {
  static const Regex joint(R"((?ix)
      (?<![=+*/-]) \ \( (?=[a-z]{3}|[^()]{0,80}(?:=|[a-z]{3}\ )|[^()]{0,40}\)\.?$(?<!\\\))(?<!\\\)\.)) [^()]{1,200} \)
      | ,?\ (?: (?:which|or)\ (?:is\ )?(?:about|approximately|roughly) | and\ indeed
              | so\ that (?!['’]|\ (?:is|will|would|means|makes)\b) | in\ order\ to
              | which (?:\ (?:will\ give|makes|means|gives|leaves|totals|equals|yields
                            |(?:comes|amounts|simplifies)\ to|results\ in))?
              | (?:we|I)\ (?:get|obtain) | so | thus | therefore | hence | then
              | making | giving | leaving | resulting\ in | meaning | for\ a\ total\ of
              | because | since | as | when | if | where | while | given | assuming | based\ on
              | (?:after|before) (?:\ [a-z]{2,20}ing)?
              | (?<!has\ |have\ |needs\ |need\ |had\ |able\ ) to (?=\ (?!the\b|an?\b|be\b)[a-z]{2})
              | (?<!anything\ )but
              | (?:and|or) (?=\ [a-z]{2}) (?!\ (?:more|less|fewer|greater|higher|lower|above|below|equal)\b) ) \b
      | [;:]\  | \ ?— | \\(?:implies|Rightarrow)\b | [⇒→] | => )");
  static const Regex result(
      R"((?ix) ^,?\ (?: which\ (?!is|about|approx|rough) | we | I\  | so$ | th(?:us|erefore|en) | hence
                                            | (?:mak|giv|leav|result|mean)ing | for ) | ^[:\\⇒→=])");
  static const Regex equal_rank(R"((?i)^(,? (which|but|and|or)|; )$)");
  static const Regex spoken_operation(R"([0-9] (times|plus|minus|divided by|[-+*/]) \$?[0-9])");
  static const Regex instruction(R"((?i)\b(add|subtract|multiply|divide)(ing)?\b[^,]*\z)");
  static const Regex obtain(R"(^ (get|obtain|find) (that )?([a-z] ?= ?)?[-$0-9])");
  std::vector<Mention> found;
  const std::string_view lead = lead_in(sentence);
  add_mentions(lead, Standing::lead_in, kind, found);
  const auto in_lead_in = std::ssize(found);
  size_t before_main_clause = found.size();
  Standing standing = Standing::main_clause;
  joint.split(after(lead, sentence), [&](std::string_view piece, bool is_joint) {
    if (!is_joint) return add_mentions(piece, standing, kind, found);
    if (piece.ends_with(')')) return add_mentions(piece.substr(2, piece.size() - 3), Standing::aside, kind, found);
    const bool works_out = (piece.ends_with("which") && has_match(spoken_operation, before(piece, sentence))) ||
                           (piece.ends_with(" to") && has_match(obtain, after(piece, sentence)) &&
                            has_match(instruction, before(piece, sentence)));
    if (has_match(result, piece) || works_out) {
      standing = Standing::main_clause;
      before_main_clause = found.size();
      // In a check, what follows from a value is no more the answer than that value.
      if (confirms(sentence) || kind.mentions(after(piece, sentence)).empty()) return;
      for (Mention& earlier : found) earlier.standing = std::max(earlier.standing, Standing::lead_in);
    } else if (has_match(equal_rank, piece)) {
      if (piece.starts_with(',') || piece.starts_with(';')) standing = Standing::main_clause;
    } else if (found.size() > before_main_clause) {
      standing = Standing::aside;
    }
  });
  for (Mention& mention : found) {
    const auto repeats_lead_in = [&](const Mention& other) { return other.value == mention.value; };
    if (std::any_of(found.begin(), found.begin() + in_lead_in, repeats_lead_in))
      mention.standing = std::max(mention.standing, Standing::lead_in);
  }
  if (found.size() > max_mentions) found.erase(found.begin(), found.end() - max_mentions);
  // Beside a number, a symbol only names it.
  const auto is_symbol = [](const Mention& mention) {
    static const Regex number(R"([0-9π∞½¼¾]|pi\b|infty)");
    return !has_match(number, mention.value);
  };
  if (!std::ranges::all_of(found, is_symbol)) std::erase_if(found, is_symbol);
  const auto is_limit = [](const Mention& mention) { return is_bound(mention.value); };
  const auto is_exact = [&](const Mention& mention) {
    return !is_limit(mention) && mention.standing == Standing::main_clause;
  };
  if (std::ranges::any_of(found, is_exact)) std::erase_if(found, is_limit);
  return found;
}

bool is_among(std::string_view value, const auto& values, const ValueKind& kind) {
  return std::ranges::any_of(values, [&](std::string_view other) { return kind.are_same(value, other); });
}

Finding distinct_values(std::span<const Mention> mentions, const ValueKind& kind, const auto& counts) {
  Finding found;
  for (const Mention& mention : mentions) {
    if (!counts(mention)) continue;
    const auto known = std::ranges::find_if(
        found.candidates, [&](const std::string& value) { return kind.are_same(mention.value, value); });
    if (known == found.candidates.end()) {
      found.candidates.push_back(mention.value);
    } else if (contains(*known, "=") && contains(mention.value, "=")) {
      *known = mention.value;  // 3x = 12 is the same equation as x = 4, which solves it.
    }
  }
  return found;
}

struct Sentence {
  std::string_view text;
  Finding value;
};

/// The last ones up to the last that has a value, in their order.
std::vector<Sentence> closing_sentences(std::string_view text, std::string_view question, const ValueKind& kind) {
  static const Regex boundary(R"((?x) \n++ | (?<![ap]\.m|\bMr|\bMrs|\bMs|\bDr|i\.e|e\.g|\bvs) [.?] (?:\s++|$)
      | (?: \.\$ | \\\] ) \K \ ++ (?=(?-i:[A-Z][a-z]|I\ )) | (?<![0-9)])!\ ++
      | (?:[,;]\ |\ \() (?=(?i:(?:and\ |which\ |as\ )?(?:(?:we|you|one)\ can\ |to\ )?(?:check|verify)(?:ing)?\b)) )");
  std::vector<std::string_view> all;
  boundary.split(text, [&](std::string_view piece, bool is_boundary) {
    if (!is_boundary && !trim(piece).empty()) all.push_back(trim(piece));
  });
  std::vector<Sentence> closing;
  for (std::string_view sentence : all | std::views::reverse) {
    if (sentence.size() > max_sentence_size)
      sentence.remove_prefix(std::min(sentence.find(' ', sentence.size() - max_sentence_size), sentence.size()));
    Finding value = value_in_sentence(sentence, question, kind);
    if (!closing.empty() || !value.empty()) closing.push_back({sentence, std::move(value)});
    if (closing.size() == max_closing_sentences) break;
  }
  std::ranges::reverse(closing);
  return closing;
}

const Sentence* last_with_value(std::span<const Sentence> sentences) {
  for (const Sentence& sentence : sentences | std::views::reverse) {
    if (!sentence.value.empty()) return &sentence;
  }
  return nullptr;
}

/// As in "so x = 7" or "7 = x".
bool is_solved(std::string_view sentence) {
  static const Regex assignment(
      R"((?x) (?:^|[a-zA-Z]{2}\ |[:,$(]\ ?) [a-zA-Z]\ ?=\ ?[^=\ ]{1,30} (?:\ [a-z]{2,20})? [$\\)\ ]*$
                                        | [0-9]\ ?=\ ?[a-zA-Z] [$\\)\ ]*$)");
  return has_match(assignment, sentence);
}

bool is_settled(const Sentence& sentence) { return is_conclusion(sentence.text) || is_solved(sentence.text); }

bool makes_use_of(std::span<const Sentence> sentences, const Finding& value, const ValueKind& kind) {
  return std::ranges::any_of(sentences, [&](const Sentence& sentence) {
    // 12/4 may be the value itself, or divide it.
    const std::string divided = replace_all(sentence.text, "/", " over ");
    return is_among(value.answer(), kind.atoms(sentence.text), kind) ||
           is_among(value.answer(), kind.atoms(divided), kind);
  });
}

/// The answer before a check that announces itself and ends the reply. Empty if there is no such check.
Finding before_announced_check(std::span<const Sentence> sentences, std::string_view question, const ValueKind& kind) {
  static const Regex announcement(R"((?ix) ^\W{0,8}
      (?: (?:and|which|now|finally|let's|let\ (?:us|me)|we|I|can|to|as|a|quick(?:ly)?|double|sanity) [-,\ ]{1,2} ){0,5}
      (?: check(?:ing)? | verif(?:y|ying|ication) | confirm(?:ing|ation)? | indeed | proof
        | test(?:ing)?\ (?:it|this|(?:the|our)\ (?:answer|result|solution)) ) \b (?!\ (?:how|what|which)\b)
      | ^\W{0,8} (?: [a-z'’]{1,12} [-,\ ]{1,2} ){0,7}   # After other words, only what follows tells it from a cheque.
        (?: (?: (?<!\bby\ |with\ a\ |the\ )check(?:ed|ing)? | verif(?:y|ied|ying|ication) | confirm(?:ed|ing)? )
            (?= [:,] | \W*$ | \ (?:that|this|it|by|our|my|the\ (?:answer|result|solution|work|math))\b )
          | (?:to\ be|make|making)\ (?:sure|certain|safe) (?= [:,] | \W*$ | \ (?:this|it|I|we)\b )
          | to\ see\ (?:this|why) | sure\ enough | does\ (?:it|this)\ work
          | th(?:is|at) (?: \ (?:works|checks\ out|makes\ sense|fits|agrees)
                          | (?:\ is|'s)\ (?:(?:right|correct),?\ )? (?:because|since) ) ) \b
      | ^(?:after\ all|working\ backwards), )");
  static const Regex prose(R"(\b[a-zA-Z]{2,20} [a-z]{2,20} [a-z]{2,20}\b)");
  static const Regex failure(R"((?i)\b(not|wrong|wait|instead|mistake|fails)\b|n't\b|≠|\\neq?\b)");
  static const Regex tautology(R"((?<![\w.])([0-9.]{1,20}) ?= ?\1\W*$)");
  const Sentence& last = sentences.back();
  for (size_t start = 1; start < sentences.size(); ++start) {
    const Sentence* const checked = last_with_value(sentences.first(start));
    if (checked == nullptr || !has_match(announcement, sentences[start].text)) continue;
    const std::span<const Sentence> check = sentences.subspan(start);
    const auto fails = [](const Sentence& sentence) { return has_match(failure, sentence.text); };
    const bool concludes_anew = is_conclusion(last.text) && !confirms(last.text) && !has_match(tautology, last.text);
    if (concludes_anew || (check.size() > 1 && std::ranges::any_of(check, fails))) continue;
    // After a check that is complete, the working may go on.
    const bool may_go_on = check.size() > 1 && !check.front().value.empty() && has_match(prose, last.text) &&
                           !confirms(last.text) && !is_among(last.value.answer(), kind.atoms(question), kind);
    const bool is_its_check = !may_go_on && (is_settled(*checked) || makes_use_of(check, checked->value, kind));
    return is_its_check ? checked->value : checked->value.with(last.value, kind);
  }
  return {};
}

/// Whether `last` puts a result back into the problem, without saying that it is a check.
bool is_silent_check(const Sentence& last, const Sentence& checked, std::string_view question, const ValueKind& kind) {
  static const Regex substitution(R"((?i)\b(substitut|plug|put)[a-z]* .{0,40}\b(back|original)\b)");
  if (names_variable(last.value.answer()) && !confirms(last.text)) return false;
  if (!is_settled(checked) || is_settled(last)) return false;
  if (!makes_use_of({&last, 1}, checked.value, kind)) return confirms(last.text) && has_match(substitution, last.text);
  const std::string noun = counted_noun(question);
  const auto counts_noun = [&](const Sentence& sentence) {
    return std::ranges::any_of(mentions_in(sentence.text, kind),
                               [&](const Mention& mention) { return leads_with(mention.sequel, noun); });
  };
  const bool has_answered = is_solved(checked.text) || (counts_noun(checked) && !counts_noun(last));
  const bool gives_what_was_given = has_answered && is_among(last.value.answer(), kind.atoms(question), kind);
  return gives_what_was_given || confirms(last.text) || has_match(substitution, last.text);
}

}  // namespace

std::string counted_noun(std::string_view question) {
  static const Regex noun(R"((?i)\bhow many ((more|fewer|less|total|additional) )?\K[a-z]{3,30}?(?=s?\b))");
  return to_lower(last_match(noun, question));
}

bool leads_with(std::string_view sequel, std::string_view noun) {
  static const Regex next_words(R"(^( [a-zA-Z]++){1,2})");
  return !noun.empty() && contains(to_lower(first_match(next_words, sequel)), noun);
}

bool is_bound(std::string_view value) {
  static const Regex sign("^[<>≤≥]");
  return has_match(sign, value);
}

bool leaves_open(std::string_view sequel) {
  static const Regex second_value(R"(^ (to|and/or|(more|less|fewer) than) \$?[0-9])");
  return has_match(second_value, sequel) || has_exception(sequel) || !bound_sign("", sequel).empty();
}

std::vector<std::string> main_clause_values(std::string_view sentence, const ValueKind& kind) {
  std::vector<std::string> values;
  for (const Mention& mention : mentions_in(sentence, kind)) {
    if (mention.standing == Standing::main_clause) values.push_back(mention.value);
  }
  return values;
}

bool is_conclusion(std::string_view sentence) {
  static const Regex opener(
      R"((?i)^\W{0,8}(so|therefore|thus|hence|in total|in conclusion|this (means|shows)|altogether)\b)");
  return has_match(opener, sentence);
}

Finding value_in_sentence(std::string_view sentence, std::string_view question, const ValueKind& kind) {
  const std::vector<Mention> mentions = mentions_in(sentence, kind);
  Finding all = distinct_values(mentions, kind, [](const Mention&) { return true; });
  if (!all.is_undecided() || has_exception(sentence)) return all;
  // A sentence that works towards a last calculation has its result, unless that checks a variable's value.
  const bool may_check = confirms(sentence) || names_variable(mentions.front().value);
  const auto last = std::ranges::find(mentions.rbegin(), mentions.rend(), true, &Mention::is_calculated);
  if (last != mentions.rend() && last->standing == Standing::main_clause && !may_check) return Finding::of(last->value);

  // Each sign that tells some of the values from the others rules those out.
  Finding left = all;
  const auto narrow = [&](const auto& holds) {
    const Finding shown = distinct_values(mentions, kind, holds);
    if (shown.empty()) return;
    std::erase_if(left.candidates, [&](const std::string& value) { return !is_among(value, shown.candidates, kind); });
  };
  const Standing best = std::ranges::min(mentions, {}, &Mention::standing).standing;
  narrow([&](const Mention& mention) { return mention.standing == best; });
  const std::vector<std::string_view> givens = kind.atoms(question);
  narrow([&](const Mention& mention) { return !is_among(mention.value, givens, kind); });
  const std::string noun = counted_noun(question);
  narrow([&](const Mention& mention) { return leads_with(mention.sequel, noun); });
  return left.candidates.size() == 1 ? left : all;
}

Finding concluding_value(std::string_view text, std::string_view question, const ValueKind& kind) {
  static const Regex remark(R"((?i)^(\(|(note|notice|remember|recall|this|that|these|of these|by the way)\b)[^=]*$)");
  static const Regex bare_result(R"(= ?-?[0-9.]{1,20}\W{0,4}$)");
  const std::vector<Sentence> sentences = closing_sentences(text, question, kind);
  if (sentences.empty()) return {};
  if (Finding checked = before_announced_check(sentences, question, kind); !checked.empty()) return checked;
  const Sentence& last = sentences.back();
  const Sentence* const previous = last_with_value(std::span(sentences).first(sentences.size() - 1));
  if (previous == nullptr) return last.value;
  const bool only_compares = is_bound(last.value.answer()) && is_settled(*previous) && !is_conclusion(last.text);
  if (only_compares || is_silent_check(last, *previous, question, kind)) return previous->value;
  const bool may_be_remark = is_conclusion(previous->text) && has_match(remark, last.text);
  // Only the problem could tell whether a bare calculation with a variable's value checks it, or goes on from it.
  const bool may_be_check = is_solved(previous->text) && !is_conclusion(last.text) &&
                            has_match(bare_result, last.text) && !names_variable(last.value.answer()) &&
                            makes_use_of({&last, 1}, previous->value, kind) && kind.atoms(question).empty();
  return may_be_remark || may_be_check ? previous->value.with(last.value, kind) : last.value;
}

}  // namespace kvpress::detail
