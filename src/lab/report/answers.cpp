#include "report/answers.hpp"

#include <fmt/ranges.h>

#include <algorithm>

#include "report/html.hpp"

namespace kvpress::detail {
namespace {

using Answer = AnsweredSample::Answer;

/// Beyond this a browser labours, and the files beside the page have all.
constexpr size_t most_page_bytes = size_t{24} << 20;
constexpr size_t most_text_bytes = 4000;
constexpr size_t unfolded_samples = 50;

struct Changes {
  int64_t grades = 0;
  int64_t answers = 0;

  auto operator<=>(const Changes&) const = default;
};

Changes changes_in(const AnsweredSample& sample) {
  Changes changes;
  for (const Answer& answer : sample.answers) {
    const Answer& first = sample.answers.front();
    const bool has_extracts = !first.extracted.empty() && !answer.extracted.empty();
    changes.grades += answer.grade != first.grade ? 1 : 0;
    changes.answers += (has_extracts ? answer.extracted != first.extracted : answer.text != first.text) ? 1 : 0;
  }
  return changes;
}

std::string shown(std::string_view text) { return escape_html(abridged(text, most_text_bytes)); }

std::string card(const Answer& answer, const std::vector<std::string>& methods) {
  const std::string_view failure = answer.is_undecided ? "undecided" : "wrong";
  const std::string_view look = answer.grade == 1 ? "right" : (answer.grade == 0 ? failure : "partly");
  const std::string grade = look == "partly" ? fmt::format("partly right, {:.2f}", answer.grade) : std::string(look);
  const std::string extracted = answer.extracted.empty() ? "" : ": " + shown(answer.extracted);
  return fmt::format(R"(<div class="card {}"><b>{}</b><p class="grade">{}{}</p><div class="text">{}</div></div>)", look,
                     escape_html(fmt::to_string(fmt::join(methods, " · "))), grade, extracted, shown(answer.text));
}

/// Methods that gave the same reply share a card.
std::string cards(const std::vector<Answer>& answers) {
  std::vector<std::pair<const Answer*, std::vector<std::string>>> distinct;
  for (const Answer& answer : answers) {
    auto same = std::ranges::find_if(distinct, [&](const auto& known) {
      return known.first->text == answer.text && known.first->grade == answer.grade;
    });
    if (same == distinct.end()) same = distinct.insert(same, {&answer, {}});
    same->second.push_back(answer.method);
  }
  std::string html;
  for (const auto& [answer, methods] : distinct) html += card(*answer, methods) + "\n";
  return html;
}

std::string sample_html(const AnsweredSample& sample, bool is_unfolded) {
  const Changes changes = changes_in(sample);
  const std::string summary = changes == Changes()
                                  ? "no change"
                                  : fmt::format("{} of {} grades and {} of the answers changed", changes.grades,
                                                sample.answers.size() - 1, changes.answers);
  std::string html = fmt::format("<details class=\"sample\"{}><summary><b>{}</b>: {}</summary>\n",
                                 is_unfolded ? " open" : "", escape_html(sample.title), summary);
  html += fmt::format("<div class=\"text\">{}</div>\n", shown(sample.question));
  if (!sample.trace.empty())
    html +=
        fmt::format("<details><summary>Trace</summary><div class=\"text\">{}</div></details>\n", shown(sample.trace));
  html += fmt::format("<p><b>Reference:</b> {}</p>\n", shown(sample.reference));
  return html + "<div class=\"cards\">\n" + cards(sample.answers) + "</div></details>\n";
}

}  // namespace

std::string answers_html(std::vector<AnsweredSample> samples) {
  std::ranges::stable_sort(samples, std::greater(), changes_in);
  std::string html;
  size_t listed = 0;
  for (; listed < samples.size() && html.size() < most_page_bytes; ++listed)
    html += sample_html(samples[listed], listed < unfolded_samples);
  if (listed < samples.size())
    html += fmt::format("<p>The other {} samples, with fewer changes, are left out.</p>\n", samples.size() - listed);
  return html;
}

}  // namespace kvpress::detail
