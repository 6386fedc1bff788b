#include "pipeline/reasoning/reply.hpp"

#include <algorithm>
#include <ranges>

#include "pipeline/reasoning/matching.hpp"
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
    result += is_match ? replace_all(piece, "\n", " ") : std::string(piece);
  });
  return result;
}

/// The answer of the last statement that has one.
std::string stated_answer(const Reply& reply, const AnswerReader& reader) {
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
            | <answer> | \\boxed\ (?=[0-9]) | 答案[是为：:]{1,2}
            | (?<!\#) \#{4} (?=\ ?[-$\\(]{0,2}[0-9a-z]) (?!\ ?(?:[0-9.]{1,8}[.):]\ |[a-z]{2}))
            | ^(?-i:A): (?=\ [-$]{0,2}[0-9][0-9,./]{0,30}$) )
          (?: \*{1,2} (?=[:\s]) :? )? \s{0,20} )");
  static const Regex working(R"((?i)^[#*\ ]{0,8}(step\ [0-9]|1[.)]\**\ +\S|(to|let|first)\b))");
  std::string maybe_incomplete;
  const std::vector<std::string_view> cues = matches(cue, reply.text);
  for (const std::string_view found : cues | std::views::reverse | std::views::take(max_statements)) {
    const std::string_view rest = after(found, reply.text);
    const std::string_view line = first_line(rest);
    // "Answer:" may also be the heading of the working.
    if (found.find('\n') != found.npos && has_match(working, line)) continue;
    std::string answer = reader.stated(line.substr(0, line.find("</answer>")));
    if (answer.empty()) continue;
    if (!reply.is_cut_off || rest != line || !line.ends_with(answer)) return answer;
    maybe_incomplete = std::move(answer);
  }
  return maybe_incomplete;
}

/// `lead` is all that comes before a heading.
std::string headline_answer(std::string_view lead, const AnswerReader& reader) {
  static const Regex plan(R"((?i)\b(to (find|solve|determine|calculate)|let|we|I|first|given)\b|[:?]\**$)");
  return lead != first_line(lead) || has_match(plan, lead) ? "" : reader.headline(lead);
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

/// An answer that the reply marks as one, by its words or by its place.
std::string marked_answer(const Reply& reply, const AnswerReader& reader) {
  static const Regex retraction(R"((?i)\b(wait|actually|correction|mistake|sorry)\b)");
  if (const std::string_view box = last_box(reply.text); !box.empty()) {
    if (std::string answer = reader.boxed(box); !answer.empty()) return answer;
  }
  std::string opening = reader.opening(reply.text);
  if (reply.is_student && !has_match(retraction, reply.text)) {
    if (opening.empty()) opening = stated_answer({.text = first_sentence(reply.text)}, reader);
    if (!opening.empty()) return opening;
  }
  if (std::string stated = stated_answer(reply, reader); !stated.empty()) return stated;
  return opening.empty() && reply.is_student ? headline_answer(before_explanation(reply.text), reader) : opening;
}

bool ends_in_conclusion(std::string_view text) {
  static const Regex conclusion(R"((?i)(^|\. )(so|therefore|thus|hence|in total)\b)");
  return has_match(conclusion, first_line(text.substr(text.rfind('\n') + 1)));
}

}  // namespace

std::string find_answer(const Reply& reply, const AnswerReader& reader) {
  static const Regex next_problem(
      R"((?xm) (?: ^[\#*\[\ ]{0,8} | (?<=[.!]\ ) )
               (?: (?:(?:New|Next|Another)\ )? (?i:question|problem|exercise) | Q | User | Human )
               (?: \ ?\#?[0-9]{1,3} [*\]]{0,2} [:.] | (?:\ [0-9]{1,3})? [*\]]{0,2} (?: : | $ ) ) )");
  static const Regex echoed_box(R"(\\boxed\{\ {0,8}\})");
  const std::string text = with_inline_formulas(after_thinking(replaced(echoed_box, searchable(reply.text), "")));

  // A model that goes on to invent problems has answered before the first of them.
  const std::vector<std::string_view> headings = matches(next_problem, text);
  for (const std::string_view heading : headings | std::views::take(max_problem_headings)) {
    const std::string_view part = trim(before(heading, text));
    std::string answer = marked_answer({.text = part, .is_student = reply.is_student}, reader);
    if (answer.empty() && ends_in_conclusion(part)) answer = reader.concluded(part);
    if (answer.empty() && reply.is_student) answer = headline_answer(part, reader);
    if (!answer.empty()) return answer;
  }
  const std::string answer =
      marked_answer({.text = text, .is_student = reply.is_student, .is_cut_off = reply.is_cut_off}, reader);
  return answer.empty() && !reply.is_cut_off ? reader.concluded(text) : answer;
}

std::string_view last_box(std::string_view text) {
  std::vector<size_t> open;  // Where each open brace's contents start; npos unless it is a box's.
  std::string_view last;
  for (size_t i = 0; i < text.size(); ++i) {
    if (text[i] == '\\' && i + 1 < text.size() && (text[i + 1] == '{' || text[i + 1] == '}' || text[i + 1] == '\\')) {
      if (!text.substr(i + 1).starts_with("\\boxed")) ++i;
    } else if (text[i] == '{') {
      const std::string_view lead = trim_right(text.substr(0, i));
      open.push_back(lead.ends_with("\\boxed") || lead.ends_with("\\fbox") ? i + 1 : text.npos);
    } else if (text[i] == '}' && !open.empty()) {
      const std::string_view contents = open.back() == text.npos ? "" : trim(text.substr(open.back(), i - open.back()));
      if (!contents.empty()) last = contents;
      open.pop_back();
    }
  }
  return last;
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
