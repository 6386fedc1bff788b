#include <kvpress/reasoning/teacher_student.hpp>

#include "data/references.hpp"
#include "grading/choice.hpp"
#include "grading/math/grade.hpp"
#include "grading/medcalc.hpp"
#include "text/unicode.hpp"

namespace kvpress::reasoning {
namespace {

detail::Reply reply_to(const Row& row, std::string_view response) {
  const detail::Json document = detail::parse_json(row.meta, row.place);
  const detail::Field meta(document, row.place);
  // A student's reply may be complete although the trace that it read was not.
  const bool is_student = meta["role"] ? meta["role"].text() == "student" : !row.student_text.empty();
  const bool is_cut_off = meta["finish_reason"].is_text() ? meta["finish_reason"].text() == "length"
                                                          : !is_student && meta["truncated"].flag_or(false);
  return {.text = response, .is_student = is_student, .is_cut_off = is_cut_off};
}

bool is_right(const std::string& mode, const detail::Record& input, const std::string& reference,
              const detail::Reply& reply) {
  if (mode == "medcalc") {
    return detail::medcalc_is_right({.truth = reference,
                                     .output_type = input.text_or_empty({"Output Type"}),
                                     .lower_limit = input.text_or_empty({"Lower Limit"}),
                                     .upper_limit = input.text_or_empty({"Upper Limit"})},
                                    reply);
  }
  const std::string letter = mode == "medxpertqa" ? detail::choice_in(reference) : "";
  return letter.empty() ? detail::math::is_right(reference, reply) : detail::choice_in(reply) == letter;
}

/// By the reply's letter, or if it has none, by the answer that it gives instead.
bool picks_right(std::span<const detail::AnswerChoice> choices, const detail::Reply& reply) {
  if (const detail::AnswerChoice* const picked = choice_labelled(choices, detail::choice_in(reply)))
    return picked->is_right;
  return std::ranges::any_of(choices, [&](const detail::AnswerChoice& choice) {
    const bool has_letter = !detail::choice_in(choice.label).empty();
    return choice.is_right && detail::math::is_right(has_letter ? choice.text : choice.label, reply);
  });
}

}  // namespace

std::optional<double> grade(const Row& row, std::string_view response) {
  const detail::Json answer = detail::parse_json(row.answer, row.place);
  std::vector<std::string> references = detail::as_texts(answer);
  std::erase_if(references, [](const std::string& reference) { return detail::trim(reference).empty(); });
  if (row.mode == "ifeval" || row.mode == "livecodebench" || answer.is_null() || references.empty())
    return std::nullopt;
  const detail::Record input{detail::parse_json(row.input, row.place), row.place};
  if (row.mode == "ruler") return detail::text_score(input, references, response);

  // MedCalc's lists are weeks and days, and no alternatives.
  if (row.mode == "medcalc" && references.size() > 1) references = {detail::as_text(answer)};
  const detail::Reply reply = reply_to(row, response);
  if (row.mode == "medxpertqa") {
    const std::vector<detail::AnswerChoice> choices = marked_choices(input, references);
    if (!choices.empty()) return picks_right(choices, reply);
  }
  return std::ranges::any_of(references,
                             [&](const std::string& reference) { return is_right(row.mode, input, reference, reply); });
}

}  // namespace kvpress::reasoning
