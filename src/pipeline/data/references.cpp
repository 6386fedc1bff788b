#include "pipeline/data/references.hpp"

#include "text/unicode.hpp"

namespace kvpress::detail {

double substring_score(std::string_view task, std::span<const std::string> answers, std::string_view response) {
  const std::string text = to_lower(response);
  const auto found = std::ranges::count_if(
      answers, [&](const std::string& answer) { return text.find(to_lower(answer)) != std::string::npos; });
  if (task.starts_with("qa")) return found > 0 ? 1 : 0;
  return answers.empty() ? 0 : static_cast<double>(found) / static_cast<double>(answers.size());
}

double text_score(const Record& input, std::span<const std::string> answers, std::string_view response) {
  return substring_score(input.text_or_empty({"task"}), answers, response);
}

}  // namespace kvpress::detail
