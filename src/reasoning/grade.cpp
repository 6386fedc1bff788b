#include <fmt/ranges.h>

#include <kvpress/reasoning/teacher_student.hpp>

#include "data/references.hpp"
#include "grading/choice.hpp"
#include "grading/final_answer.hpp"
#include "grading/math/grade.hpp"
#include "grading/medcalc.hpp"
#include "reasoning/verdict.hpp"
#include "text/unicode.hpp"

namespace kvpress::detail {
namespace {

Reply reply_to(const reasoning::Row& row, std::string_view response) {
  const Json document = parse_json(row.meta, row.place);
  const Field meta(document, row.place);
  // A student's reply may be complete although the trace that it read was not.
  const bool is_student = meta["role"] ? meta["role"].text() == "student" : !row.student_text.empty();
  const bool is_cut_off = meta["finish_reason"].is_text() ? meta["finish_reason"].text() == "length"
                                                          : !is_student && meta["truncated"].flag_or(false);
  return {.text = response, .is_student = is_student, .is_cut_off = is_cut_off};
}

math::Comparison compare_with(const std::string& mode, const Record& input, const std::string& reference,
                              const Reply& reply) {
  if (mode == "medcalc") {
    const MedCalcTruth expected{.truth = reference,
                                .output_type = input.text_or_empty({"Output Type"}),
                                .lower_limit = input.text_or_empty({"Lower Limit"}),
                                .upper_limit = input.text_or_empty({"Upper Limit"})};
    return {reference, medcalc_answer(reference, reply), medcalc_is_right(expected, reply)};
  }
  const std::string letter = mode == "medxpertqa" ? choice_in(reference) : "";
  if (letter.empty()) return math::compare(reference, reply);
  const std::string given = choice_in(reply);
  return {letter, given, given == letter};
}

/// By the reply's letter, or if it has none, by the answer that it gives instead.
Verdict judge_choice(std::span<const AnswerChoice> choices, const Reply& reply) {
  const AnswerChoice* const picked = choice_labelled(choices, choice_in(reply));
  Verdict verdict{.grade = picked != nullptr && picked->is_right ? 1.0 : 0.0,
                  .extracted = picked != nullptr ? picked->label : ""};
  std::vector<std::string> references;
  for (const AnswerChoice& choice : choices) {
    if (!choice.is_right) continue;
    references.push_back(fmt::format("{}: {}", choice.label, choice.text));
    if (picked != nullptr || verdict.grade == 1) continue;
    const bool has_letter = !choice_in(choice.label).empty();
    const math::Comparison comparison = math::compare(has_letter ? choice.text : choice.label, reply);
    verdict = {.grade = comparison.is_right ? 1.0 : 0.0, .extracted = comparison.given};
  }
  verdict.reference = fmt::to_string(fmt::join(references, " or "));
  return verdict;
}

}  // namespace

std::optional<Verdict> judge(const reasoning::Row& row, std::string_view response) {
  const Json answer = parse_json(row.answer, row.place);
  std::vector<std::string> references = as_texts(answer);
  std::erase_if(references, [](const std::string& reference) { return trim(reference).empty(); });
  if (row.mode == "ifeval" || row.mode == "livecodebench" || answer.is_null() || references.empty())
    return std::nullopt;
  const Record input{parse_json(row.input, row.place), row.place};
  if (row.mode == "ruler")
    return Verdict{.grade = text_score(input, references, response),
                   .reference = fmt::to_string(fmt::join(references, "; "))};

  // MedCalc's lists are weeks and days, and no alternatives.
  if (row.mode == "medcalc" && references.size() > 1) references = {as_text(answer)};
  const Reply reply = reply_to(row, response);
  if (row.mode == "medxpertqa") {
    const std::vector<AnswerChoice> choices = marked_choices(input, references);
    if (!choices.empty()) return judge_choice(choices, reply);
  }
  Verdict verdict;
  for (std::string& reference : references) {
    const math::Comparison comparison = compare_with(row.mode, input, reference, reply);
    if (verdict.grade == 0) verdict = {.grade = comparison.is_right ? 1.0 : 0.0, .extracted = comparison.given};
    reference = comparison.wanted;
  }
  verdict.reference = fmt::to_string(fmt::join(references, " or "));
  return verdict;
}

}  // namespace kvpress::detail

std::optional<double> kvpress::reasoning::grade(const Row& row, std::string_view response) {
  const std::optional<detail::Verdict> verdict = detail::judge(row, response);
  return verdict ? std::optional(verdict->grade) : std::nullopt;
}
