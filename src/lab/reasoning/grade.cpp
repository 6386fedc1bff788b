#include <fmt/ranges.h>

#include <kvpress/reasoning/teacher_student.hpp>

#include "data/layouts.hpp"
#include "grading/graders.hpp"
#include "reasoning/problems.hpp"
#include "reasoning/rows.hpp"

namespace kvpress::detail {
namespace {

Reply reply_to(const reasoning::Row& row, std::string_view question, std::string_view response) {
  const bool is_student = is_students(row);
  // A student's reply may be complete although the trace that it read was not.
  const bool is_cut_off = row.meta.hit_token_limit.value_or(!is_student && row.meta.truncated);
  return {.text = response, .is_student = is_student, .is_cut_off = is_cut_off, .question = question};
}

Verdict verdict_of(const Comparison& comparison) {
  return {.grade = comparison.is_right ? 1.0 : 0.0,
          .extracted = comparison.given.shown(),
          .is_undecided = comparison.given.is_undecided()};
}

Comparison compare_with(const std::string& mode, const Record& input, const std::string& reference,
                        const Reply& reply) {
  if (mode == "medcalc") {
    const MedCalcTruth expected{.truth = reference,
                                .output_type = input.text_or_empty({"Output Type"}),
                                .lower_limit = input.text_or_empty({"Lower Limit"}),
                                .upper_limit = input.text_or_empty({"Upper Limit"})};
    return compare_medcalc(expected, reply);
  }
  const std::string letter = mode == "medxpertqa" ? choice_in({.text = reference}).answer() : "";
  if (letter.empty()) return math::compare(reference, reply);
  const Finding given = choice_in(reply);
  return {letter, given, given.answer() == letter};
}

/// By the reply's letter, or if it has none, by the answer that it gives instead.
Verdict judge_choice(std::span<const AnswerChoice> choices, const Reply& reply) {
  const Finding letter = choice_in(reply);
  const AnswerChoice* const picked = choice_labelled(choices, letter.answer());
  Verdict verdict{.grade = picked != nullptr && picked->is_right ? 1.0 : 0.0,
                  .extracted = picked != nullptr ? picked->label : ""};
  if (letter.is_undecided()) verdict = verdict_of({.given = letter});
  std::vector<std::string> references;
  for (const AnswerChoice& choice : choices) {
    if (!choice.is_right) continue;
    references.push_back(fmt::format("{}: {}", choice.label, choice.text));
    if (picked != nullptr || letter.is_undecided() || verdict.grade == 1) continue;
    const bool has_letter = !choice_in({.text = choice.label}).empty();
    verdict = verdict_of(math::compare(has_letter ? choice.text : choice.label, reply));
  }
  verdict.reference = fmt::to_string(fmt::join(references, " or "));
  return verdict;
}

}  // namespace

std::optional<Verdict> judge(const reasoning::Row& row, std::string_view response) {
  const Json answer = parse_json(row.answer, row.place);
  std::vector<std::string> references = as_texts(answer);
  if (has_official_grader(row.mode) || references.empty()) return std::nullopt;
  const Record input = input_of(row);
  if (row.mode == "ruler") {
    const std::vector<std::string> wanted = references.size() == 1 ? references_in(input, references[0]) : references;
    const std::optional<double> score = matching_of(input, wanted).score(wanted, response);
    return Verdict{
        .grade = score.value_or(0), .reference = fmt::to_string(fmt::join(references, "; ")), .is_undecided = !score};
  }

  // MedCalc's lists are weeks and days, and no alternatives.
  if (row.mode == "medcalc" && references.size() > 1) references = {as_text(answer)};
  const Field problem = input.find({"problem", "question"});
  const Reply reply = reply_to(row, row.prompt.empty() && problem.is_text() ? problem.text() : row.prompt, response);
  if (row.mode == "medxpertqa") {
    const std::vector<AnswerChoice> choices = marked_choices(input, references);
    if (!choices.empty()) return judge_choice(choices, reply);
  }
  Verdict verdict;
  for (std::string& reference : references) {
    const Comparison comparison = compare_with(row.mode, input, reference, reply);
    if (verdict.grade == 0) verdict = verdict_of(comparison);
    reference = comparison.wanted;
  }
  verdict.reference = fmt::to_string(fmt::join(references, " or "));
  return verdict;
}

}  // namespace kvpress::detail

std::optional<double> kvpress::reasoning::grade(const Row& row, std::string_view response) {
  const std::optional<detail::Verdict> verdict = detail::judge(row, response);
  return verdict && !verdict->is_undecided ? std::optional(verdict->grade) : std::nullopt;
}
