#include "grading/reply.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cctype>
#include <memory>
#include <ranges>

#include "grading/patterns.hpp"
#include "text/unicode.hpp"

namespace kvpress::detail {
namespace {

// These keep the time linear for a reply that repeats itself without end.
constexpr size_t max_line_size = 2000;
constexpr size_t max_statements = 32;
constexpr size_t max_problem_headings = 8;

std::string_view after_thinking(std::string_view text) {
  constexpr std::string_view tag = "</think>";
  const size_t end = text.rfind(tag);
  const std::string_view rest = end == text.npos ? "" : trim(text.substr(end + tag.size()));
  return rest.empty() ? trim(text.substr(0, end)) : rest;
}

/// A displayed formula becomes one line, so that all else can go by lines.
std::string with_inline_formulas(std::string_view text) {
  static const Regex display(R"((?s)(?<!\\)\\\[.{1,1000}?\\\]|\$\$.{1,1000}?\$\$)");
  std::string result;
  display.split(text, [&](std::string_view piece, bool is_match) {
    const bool follows_formula = result.ends_with("\\]") && std::isalpha(static_cast<unsigned char>(piece[0])) != 0;
    result += is_match ? replace_all(piece, "\n", " ") : (follows_formula ? " " : "") + std::string(piece);
  });
  return result;
}

/// The contents of every box that is closed and not blank, in the order in which they close.
std::vector<std::string_view> boxes_in(std::string_view text) {
  std::vector<size_t> open;  // Where each open brace's contents start; npos unless it is a box's.
  std::vector<std::string_view> boxes;
  for (size_t i = 0; i < text.size(); ++i) {
    if (text[i] == '\\' && i + 1 < text.size() && (text[i + 1] == '{' || text[i + 1] == '}' || text[i + 1] == '\\')) {
      if (!text.substr(i + 1).starts_with("\\boxed")) ++i;
    } else if (text[i] == '{') {
      const std::string_view lead = trim_right(text.substr(0, i));
      open.push_back(lead.ends_with("\\boxed") || lead.ends_with("\\fbox") ? i + 1 : text.npos);
    } else if (text[i] == '}' && !open.empty()) {
      const std::string_view contents = open.back() == text.npos ? "" : trim(text.substr(open.back(), i - open.back()));
      if (!contents.empty()) boxes.push_back(contents);
      open.pop_back();
    }
  }
  return boxes;
}

/// Whether only a comma, "and" or "or" stands between the contents of two boxes of one text.
bool are_listed_together(std::string_view first, std::string_view second) {
  constexpr std::ptrdiff_t max_gap_size = 80;
  static const Regex separator(R"((?x) ^\s*\}
      (?<markup> (?: [\s$*~{}] | \\[()\[\]\ ,;] | \\(?:text|q?quad) )*+ )
      (?: , (?&markup) (?:and|or)? | and | or ) (?&markup) \\(?:boxed|fbox) \s*\{\s* \z )");
  const std::ptrdiff_t gap_size = second.data() - std::to_address(first.end());
  return gap_size > 0 && gap_size <= max_gap_size && has_match(separator, {first.end(), second.begin()});
}

std::string boxed_answer(std::string_view text, const AnswerReader& reader) {
  std::vector<std::string> items;
  for (const std::string_view box : last_boxes(text)) {
    if (std::string item = reader.boxed(box); !item.empty()) items.push_back(std::move(item));
  }
  return fmt::to_string(fmt::join(items, ", "));
}

/// What announces an answer, such as "the answer is".
const Regex& statement_cue() {
  static const Regex cue(
      R"((?ixm)
        # Neither a plan nor a supposition states anything.
        \b(?: if|whether|suppose|assume|assuming|determine|find|calculate|compute|to\ get|check|verify )
          \ (?:that\ )? (?:the|our|my) \ (?:final\ |correct\ )? answer \b (*SKIP)(*FAIL)
        | \b answer\ is\ (?:not|indeed\ correct|correct|incorrect|wrong|consistent|reasonable|helpful|useful) \b
          (*SKIP)(*FAIL)
        | (?: \b(?: answer | (?:correct|best|right|final)\ (?:choice|option) )
              (?: \ to\ (?:the|this|your)\ (?:question|problem) )? [*_]{0,2}
              (?: \ (?: is | are | (?:would|should|must|will)\ be ) \b [*_]{0,2} \ ?:? | \ ?[:=：] )
            | ^[\#*\ ]{0,8} (?:final\ )? answer [*\ ]{0,4} $
            | ["'] (?:final[_\ ]?)? answer ["'] \ ?: (?=\ ?[^\s{])
            | <answer> | \\boxed\ (?=[0-9]) | 答案[是为：:]{1,2}
            | (?<!\#) \#{4} (?=\ ?[-$\\(]{0,2}[0-9a-z]) (?!\ ?(?:[0-9.]{1,8}[.):]\ |[a-z]{2}))
            | ^(?-i:A): (?=\ [-$]{0,2}[0-9][0-9,./]{0,30}$) )
          (?: \*{1,2} (?=[:\s]) :? )? \s{0,20} )");
  return cue;
}

/// What a cue announces: the rest of its line, XML element or JSON field.
std::string announced_by(std::string_view cue, std::string_view line) {
  static const Regex json_value(R"re(^"\K(?:[^"\\]|\\.)*+|^'\K[^']*+|^\[\K[^\]]*+|^[^,}]++)re");
  const bool is_json_key = cue.starts_with('"') || cue.starts_with('\'');
  if (is_json_key) return replace_all(first_match(json_value, line), "\\\\", "\\");
  return std::string(line.substr(0, line.find("</answer>")));
}

/// The answer of the last statement that has one.
Finding stated_answer(const Reply& reply, const AnswerReader& reader) {
  static const Regex working(R"((?i)^[#*\ ]{0,8}(step\ [0-9]|1[.)]\**\ +\S|(to|let|first)\b))");
  Finding maybe_incomplete;
  const std::vector<std::string_view> cues = matches(statement_cue(), reply.text);
  for (const std::string_view found : cues | std::views::reverse | std::views::take(max_statements)) {
    const std::string_view rest = after(found, reply.text);
    const std::string_view line = first_line(rest);
    // "Answer:" may also be the heading of the working.
    if (found.find('\n') != found.npos && has_match(working, line)) continue;
    Finding answer = reader.stated(announced_by(found, line));
    if (answer.empty()) continue;
    if (!reply.is_cut_off || rest != line || !line.ends_with(answer.candidates.back())) return answer;
    maybe_incomplete = std::move(answer);
  }
  return maybe_incomplete;
}

/// `lead` is all that comes before a heading.
Finding headline_answer(std::string_view lead, const AnswerReader& reader) {
  static const Regex plan(R"((?i)\b(to (find|solve|determine|calculate)|let|we|I|first|given)\b|[:?]\**$)");
  return lead != first_line(lead) || has_match(plan, lead) ? Finding() : reader.headline(lead);
}

/// Empty if the text has no explanation under a heading or in a list.
std::string_view before_explanation(std::string_view text) {
  static const Regex heading(
      R"((?imx) ^[\#*\ ]{0,8} (?: 1[.)]\  | (?:explanation|reasoning|solution|here's\ (?:how|why))\b
                                | step(?:\ [0-9]|.by.step) ) | \ Step\ 1: )");
  const std::string_view found = first_match(heading, text);
  return found.empty() ? "" : trim(before(found, text));
}

std::string_view first_sentence(std::string_view text) {
  const std::string_view line = first_line(text);
  const size_t stop = line.find(". ");
  return stop == line.npos ? line : line.substr(0, stop + 2);
}

bool has_retraction(std::string_view text) {
  static const Regex retraction(R"((?imx)
      (?: ^ | [.!?…—] ) [\#*_(\ ]{0,8} (?: (?:but|oh|no|hmm),?\ )? (?: wait(?!\ time) | actually | sorry | correction ) \b
      | \b(?: my | made\ a ) \ mistake\b | \b answer\ is\ actually\b )");
  return has_match(retraction, text);
}

/// What a student begins with, by itself or as in "The answer is 45."
Opening student_opening(std::string_view text, const AnswerReader& reader) {
  if (Opening opening = reader.opening(text); !opening.answer.empty()) return opening;
  const std::string_view sentence = first_sentence(text);
  const std::string_view cue = last_match(statement_cue(), sentence);
  if (cue.empty()) return {};
  return {.answer = stated_answer({.text = sentence}, reader).answer(),
          .is_bare = reader.opening(announced_by(cue, after(cue, sentence))).is_bare};
}

/// An answer that the reply marks as one: by a box, by a statement, or by a student's beginning with it.
Finding marked_answer(const Reply& reply, const AnswerReader& reader) {
  if (const std::string boxed = boxed_answer(reply.text, reader); !boxed.empty()) return Finding::of(boxed);
  if (reply.is_student && !has_retraction(reply.text)) {
    // The statements of a reply that was cut off may be about its steps.
    const Opening opening = student_opening(reply.text, reader);
    if (!opening.answer.empty() && (opening.is_bare || reply.is_cut_off)) return Finding::of(opening.answer);
  }
  return stated_answer(reply, reader);
}

/// For a reply that marks no answer.
Finding leading_answer(const Reply& reply, const AnswerReader& reader) {
  const Finding answer = Finding::of(reader.opening(reply.text).answer);
  return answer.empty() && reply.is_student ? headline_answer(before_explanation(reply.text), reader) : answer;
}

bool ends_in_conclusion(std::string_view text) {
  static const Regex conclusion(R"((?i)(^|\. )(so|therefore|thus|hence|in total)\b)");
  return has_match(conclusion, first_line(text.substr(text.rfind('\n') + 1)));
}

/// All that comes before each heading such as "Question:", the shortest first.
std::vector<Reply> before_problem_headings(const Reply& reply) {
  static const Regex next_problem(
      R"((?xm) (?: ^[\#*\[\ ]{0,8} | (?<=[.!]\ ) )
               (?: (?:(?:New|Next|Another)\ )? (?i:question|problem|exercise) | Q | User | Human )
               (?: \ ?\#?[0-9]{1,3} [*\]]{0,2} [:.] | (?:\ [0-9]{1,3})? [*\]]{0,2} (?: : | $ ) ) )");
  const std::vector<std::string_view> headings = matches(next_problem, reply.text);
  std::vector<Reply> parts;
  for (const std::string_view heading : headings | std::views::take(max_problem_headings))
    parts.push_back({.text = trim(before(heading, reply.text)), .is_student = reply.is_student});
  return parts;
}

/// Undecided if both are answers, and differ. Else the first.
Finding either(const Finding& first, const Finding& second, const AnswerReader& reader) {
  return first.empty() ? first : first.with(second, reader);
}

Finding answer_by_rules(const Reply& reply, const AnswerReader& reader) {
  // After a marked answer, a heading starts a problem that the model invents. Before one, it restates the question.
  const std::vector<Reply> parts = before_problem_headings(reply);
  for (const Reply& part : parts) {
    if (Finding answer = marked_answer(part, reader); !answer.empty()) return answer;
  }
  if (Finding answer = marked_answer(reply, reader); !answer.empty()) return answer;

  for (const Reply& part : parts) {
    Finding answer = leading_answer(part, reader);
    if (answer.empty() && ends_in_conclusion(part.text)) answer = reader.concluded(part.text);
    if (answer.empty() && part.is_student) answer = headline_answer(part.text, reader);
    if (!answer.empty()) return answer;
  }
  Finding opening = leading_answer(reply, reader);
  if (reply.is_cut_off) return opening;
  if (opening.empty()) return reader.concluded(reply.text);
  // What the reply opens with may have been the first step of its working.
  const bool concludes = ends_in_conclusion(reply.text) || has_retraction(reply.text);
  return concludes ? either(opening, reader.concluded(reply.text), reader) : opening;
}

/// The words with which a reply's last sentence offers another answer, as in "Or maybe it is 7."
std::string_view second_thought(std::string_view text) {
  static const Regex cue(R"((?imx)
      (?: (?: ^ | (?<=[.?!,;]\ ) | \( ) (?:but\ |although\ |though\ |alternatively,\ )?
          (?: (?:(?:it|the\ answer)\ )? (?:could|might|may)\ (?:also\ |instead\ )?be | maybe | perhaps | possibly
            | another\ possib[a-z]{1,6}(?:\ answer)?\ is )
        | (?: ^ | (?<=[.?!]\ ) ) or (?!\ rather|,?\ (?:in\ other|equivalently|about|approximately))
        | \b or,?\ (?: maybe | perhaps | possibly | else | (?:it|the\ answer)\ (?:is|could|might|may) )
        | (?: \. | ,?\ (?:but|though|although) ) \ (?= [0-9][0-9./]{0,20}\ (?: (?:would|could|might)\ also\ work
            | is\ (?:also|equally|just\ as)\ (?:possible|likely|plausible|correct) ) )
        | (?: ,\  | \( ) or (?=\ \$?[0-9]++\$?\)?\.?\z)
        | [0-9]\ ([a-z]{1,20}+),?\ \K or (?=\ \$?[0-9][0-9.,]{0,20}\ \1\b(?![^.]{0,80}[0-9])) ) \b
      (?= (?:[^.\n]|\.[0-9]){1,80}+ \.? \z ))");
  return last_match(cue, text);
}

}  // namespace

Finding find_answer(const Reply& reply, const AnswerReader& reader) {
  static const Regex echoed_box(R"(\\boxed\{\ {0,8}\})");
  const std::string text = with_inline_formulas(after_thinking(replaced(echoed_box, searchable(reply.text), "")));
  const Reply whole{.text = text, .is_student = reply.is_student, .is_cut_off = reply.is_cut_off};
  if (const std::string_view cue = second_thought(text); !cue.empty() && !reply.is_cut_off && boxes_in(text).empty()) {
    const Finding first = answer_by_rules({.text = trim(before(cue, text)), .is_student = reply.is_student}, reader);
    Finding both = either(first, reader.concluded(trim(after(cue, text))), reader);
    if (both.is_undecided()) return both;
  }
  return answer_by_rules(whole, reader);
}

std::vector<std::string_view> last_boxes(std::string_view text) {
  std::vector<std::string_view> list;
  for (const std::string_view box : boxes_in(text)) {
    if (!list.empty() && !are_listed_together(list.back(), box)) list.clear();
    list.push_back(box);
  }
  return list;
}

std::string_view first_line(std::string_view text) {
  const std::string_view start = text.substr(0, max_line_size);
  const std::string_view line = start.substr(0, start.find('\n'));
  return line.substr(0, find_invalid_utf8(line));
}

std::string searchable(std::string_view text) {
  std::string result;
  while (!text.empty()) {
    const Character next = first_character(text);
    if (text[0] != '\r') result += next.status == Character::valid ? text.substr(0, next.size) : replacement_character;
    text.remove_prefix(next.size);
  }
  return result;
}

}  // namespace kvpress::detail
