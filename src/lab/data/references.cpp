#include "data/references.hpp"

#include "data/literals.hpp"
#include "data/words.hpp"
#include "text/unicode.hpp"

namespace kvpress::detail {

std::string_view Matching::graded_part(std::string_view response) const {
  return first_line ? trim_left(response).substr(0, trim_left(response).find('\n')) : response;
}

std::optional<double> Matching::score(std::span<const std::string> references, std::string_view response) const {
  if (by == By::choice) return picks_right_choice(choices, response);
  response = graded_part(response);
  const Words words(response);
  const std::string folded = by == By::substring ? fold_text(response) : "";
  const auto is_found = [&](const std::string& reference) {
    const std::string wanted = fold_text(reference);
    if (wanted.empty()) return false;
    if (by == By::words) return words.hold(reference);
    // pandas turns 41 into 41.0.
    return contains(folded, wanted) || (is_number(reference) && words.hold(reference));
  };
  const auto found = std::ranges::count_if(references, is_found);
  if (found == 0) return 0;
  return any ? 1 : static_cast<double>(found) / static_cast<double>(references.size());
}

std::vector<std::string> text_references(const Json& answer) {
  if (!answer.is_string()) return as_texts(answer);
  const std::string_view text = trim(answer.get_ref<const std::string&>());
  const std::optional<Json> list = parse_literal(text);
  if (!list || !list->is_array()) return as_texts(answer);
  const bool is_point = text.starts_with('(') && std::ranges::all_of(*list, &Json::is_number);
  return as_texts(is_point ? answer : *list);
}

std::vector<std::string> references_in(const Record& record, const Json& answer) {
  return choices_of(record).empty() ? text_references(answer) : as_texts(answer);
}

void check_references(const Field& answer) {
  const std::string_view text = answer.is_text() ? trim(answer.text()) : "";
  const std::optional<Json> literal = parse_literal(text);
  if (!literal && (text.starts_with("['") || text.starts_with("[\"")))
    answer.refuse("starts like a list, but is none; is it cut short, or abridged with ...?");
  const bool is_dict = answer.is_object() || (literal && text.starts_with("{'"));
  const bool is_nested = (answer.is_list() && std::ranges::any_of(answer.json(), &Json::is_structured)) ||
                         (literal && literal->is_array() && std::ranges::any_of(*literal, &Json::is_structured));
  if (is_dict || is_nested) answer.refuse("must be text, a number or a list of these");
}

}  // namespace kvpress::detail
