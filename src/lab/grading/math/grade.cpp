#include <fmt/format.h>
#include <fmt/ranges.h>

#include "grading/graders.hpp"
#include "grading/math/compare.hpp"
#include "grading/patterns.hpp"
#include "grading/worded_values.hpp"
#include "text/unicode.hpp"

namespace kvpress::detail::math {
namespace {

std::string bare_answer(std::string_view reference) {
  constexpr std::string_view mark = "####";
  if (const size_t place = reference.rfind(mark); place != reference.npos) reference.remove_prefix(place + mark.size());
  const std::vector<std::string_view> boxes = last_boxes(reference);
  return boxes.empty() ? std::string(trim(reference)) : fmt::to_string(fmt::join(boxes, ", "));
}

/// Contests write an option's letter before its value: \textbf{(C) }5.
std::string without_option_label(std::string_view answer) {
  static const Regex label(R"((?x) ^(?:\$|\\\()? (?:\\[a-z]{4,6}\ ?\{\ ?)?
                                   \K (?: \(?[A-J]\):? (?=[\ }\\~0-9]) | [A-J][.:] (?=\ [-0-9\\]) ))");
  return replaced(label, answer, "");
}

Finding without_option_labels(Finding found) {
  for (std::string& candidate : found.candidates) candidate = without_option_label(candidate);
  return found;
}

}  // namespace

Comparison compare(std::string_view reference, const Reply& reply) {
  static const Regex option(R"(^\$?(\\[a-z]{4,6}\{)?\ ?\(?\K[A-J](?=\)?\ ?\}?\$?$))");
  static const Regex words(R"(^(\\[a-z]{4,6}\{)?[\p{L}\ '.-]{2,100}\}?$|^[a-zA-Z]$)");
  const std::string answer = bare_answer(searchable(reference));
  if (const std::string_view letter = first_match(option, answer); !letter.empty()) {
    const Finding given = choice_in(reply);
    return {std::string(letter), given, given.answer() == letter};
  }
  std::string wanted = without_option_label(answer);
  if (std::string digits = with_digits(wanted); real_value(digits)) wanted = std::move(digits);
  if (has_match(words, wanted)) {
    const Finding given = without_option_labels(final_words(reply));
    const bool differs_in_case = wanted.size() > 1 && is_same_answer(to_lower(wanted), to_lower(given.answer()));
    return {wanted, given, is_same_answer(wanted, given.answer()) || differs_in_case};
  }
  const Finding given = without_option_labels(final_value(reply, /*one_value=*/real_value(wanted).has_value()));
  return {wanted, given,
          is_same_answer(wanted, given.answer()) && has_asked_form(searchable(reply.question), wanted, given.answer())};
}

}  // namespace kvpress::detail::math
