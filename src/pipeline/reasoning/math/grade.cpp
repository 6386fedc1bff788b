#include "pipeline/reasoning/math/grade.hpp"

#include "pipeline/reasoning/choice.hpp"
#include "pipeline/reasoning/final_answer.hpp"
#include "pipeline/reasoning/matching.hpp"
#include "pipeline/reasoning/math/compare.hpp"
#include "text/unicode.hpp"

namespace kvpress::detail::math {
namespace {

std::string_view bare_answer(std::string_view reference) {
  constexpr std::string_view mark = "####";
  if (const size_t place = reference.rfind(mark); place != reference.npos) reference.remove_prefix(place + mark.size());
  const std::string_view box = last_box(reference);
  return box.empty() ? trim(reference) : box;
}

}  // namespace

bool is_right(std::string_view reference, const Reply& reply) {
  static const Regex option(R"(^\$?(\\[a-z]{4,6}\{)?\ ?\(?\K[A-J](?=\)?\ ?\}?\$?$))");
  static const Regex words(R"(^(\\[a-z]{4,6}\{)?[\p{L}\ '.-]{2,100}\}?$|^[a-zA-Z]$)");
  const std::string text = searchable(reference);
  const std::string_view wanted = bare_answer(text);
  if (const std::string_view letter = first_match(option, wanted); !letter.empty()) return choice_in(reply) == letter;
  if (has_match(words, wanted)) {
    const std::string given = final_words(reply);
    return is_same_answer(wanted, given) || (wanted.size() > 1 && is_same_answer(to_lower(wanted), to_lower(given)));
  }
  return is_same_answer(wanted, final_value(reply));
}

}  // namespace kvpress::detail::math
