#include "reasoning/score_report.hpp"

#include <fmt/format.h>

#include "core/files.hpp"
#include "report/answers.hpp"
#include "report/chart.hpp"
#include "report/html.hpp"
#include "text/display.hpp"
#include "text/unicode.hpp"

namespace kvpress::detail {
namespace {

constexpr const char* page_name = "scores.html";
constexpr const char* chart_name = "accuracy.svg";
constexpr const char* grades_name = "grades.json";

using Scores = std::vector<const GroupScore*>;

std::map<std::string, Scores> graded_by_mode(std::span<const GroupScore> scores) {
  std::map<std::string, Scores> by_mode;
  for (const GroupScore& score : scores) {
    if (score.graded > 0) by_mode[score.group->mode].push_back(&score);
  }
  return by_mode;
}

Chart accuracy_chart(const Scores& scores) {
  Chart chart{.x_label = "budget (entries a head)", .y_label = "accuracy (%)", .grouped_x = true};
  const bool any_budget = std::ranges::any_of(scores, [](const GroupScore* score) { return score->budget > 0; });
  for (const GroupScore* const score : scores) {
    const auto [mean, low, high] = score->accuracy;
    if (score->budget == 0 && any_budget) {
      chart.levels.push_back({score->title(), 100 * mean});
      continue;
    }
    const std::string name(trim(score->name + " " + score->group->label()));
    auto series = std::ranges::find(chart.series, name, &Chart::Series::name);
    if (series == chart.series.end()) series = chart.series.insert(series, {name, {}});
    series->points.push_back({.x = static_cast<double>(score->budget),
                              .y = 100 * mean,
                              .tooltip = fmt::format("{}: {:.1f}%", score->title(), 100 * mean),
                              .bar = std::pair(100 * low, 100 * high)});
  }
  if (!any_budget) chart.x_label = "no budget";
  return chart;
}

/// `scores` are of one role. Students that read different traces of a problem are listed apart.
std::vector<AnsweredSample> answers_of(Scores scores) {
  std::set<std::string> baselines;
  for (const GroupScore* const score : scores) {
    if (score->change) baselines.insert(score->change->baseline);
  }
  std::ranges::stable_partition(scores, [&](const GroupScore* own) { return baselines.contains(own->title()); });
  std::map<RowKey, AnsweredSample> samples;
  for (const GroupScore* const score : scores) {
    const ScoreGroup& group = *score->group;
    for (size_t i = 0; i < group.responses.size(); ++i) {
      const auto& [row, response] = group.responses[i];
      const std::optional<Verdict>& verdict = score->verdicts[i];
      if (!verdict) continue;
      const AnsweredSample unanswered{.title = fmt::format("Row {}", row.index),
                                      .question = row.prompt,
                                      .trace = group.is_student ? row.think : "",
                                      .reference = verdict->reference};
      samples.try_emplace(group.key_of(row), unanswered)
          .first->second.answers.push_back({.method = score->title(),
                                            .text = response,
                                            .extracted = verdict->extracted,
                                            .grade = verdict->grade,
                                            .is_undecided = verdict->is_undecided});
    }
  }
  std::vector<AnsweredSample> listed;
  listed.reserve(samples.size());
  for (auto& entry : samples) listed.push_back(std::move(entry.second));
  return listed;
}

std::string page_of(std::span<const GroupScore> scores) {
  const std::map<std::string, Scores> by_mode = graded_by_mode(scores);
  std::string body;
  for (const auto& [mode, own] : by_mode) {
    body += fmt::format("<h2>Accuracy against budget: {}</h2>\n<p>Bars are 95% intervals.</p>\n", escape_html(mode));
    body += accuracy_chart(own).svg();
  }
  body +=
      "<h2>Results</h2>\n<p>A change is in points, row by row. If its interval holds 0, it may be noise. The column "
      "<i>cut</i> counts the replies that hit the token limit. An <i>undecided</i> reply leaves open which answer it "
      "gives, and does not count as right.</p>\n" +
      score_table(scores).html();
  for (const auto& [mode, own] : by_mode) {
    for (const bool of_students : {true, false}) {
      Scores peers = own;
      std::erase_if(peers, [&](const GroupScore* score) { return score->group->is_student != of_students; });
      if (peers.empty()) continue;
      body += fmt::format("<h2>{} answers: {}</h2>\n<p>Those that compression changed come first.</p>\n",
                          of_students ? "Students'" : "Teachers'", escape_html(mode));
      body += answers_html(answers_of(std::move(peers)));
    }
  }
  return html_page("Scores of teachers and students", body);
}

/// A JSON array with an item on each line.
std::string grades_of(std::span<const GroupScore> scores) {
  std::string lines;
  for (const GroupScore& score : scores) {
    const ScoreGroup& group = *score.group;
    for (size_t i = 0; i < group.responses.size(); ++i) {
      const std::optional<Verdict>& verdict = score.verdicts[i];
      if (!verdict) continue;
      lines += lines.empty() ? "\n" : ",\n";
      lines += dump({{"method", group.method},
                     {"mem_len", group.mem_len},
                     {"mode", group.mode},
                     {"differs_in", group.distinction},
                     {"row", group.responses[i].first.index},
                     {"reference", verdict->reference},
                     {"extracted", verdict->extracted},
                     {"grade", verdict->is_undecided ? Json() : Json(verdict->grade)}});
    }
  }
  return "[" + lines + "\n]\n";
}

}  // namespace

ResultTable score_table(std::span<const GroupScore> scores) {
  ResultTable table{.rows = std::vector<std::vector<std::string>>(scores.size())};
  const auto add = [&](const std::string& title, char alignment, const auto& cell) {
    table.header.push_back(title);
    table.alignments += alignment;
    for (size_t i = 0; i < scores.size(); ++i) table.rows[i].push_back(cell(scores[i]));
  };
  const auto any = [&](const auto& holds) { return std::ranges::any_of(scores, holds); };
  add("method", 'l', [](const GroupScore& own) { return own.name; });
  add("mem_len", 'r', [](const GroupScore& own) {
    const int64_t shown = std::max(own.group->mem_len, own.budget);
    return shown > 0 ? std::to_string(shown) : "-";
  });
  add("mode", 'l', [](const GroupScore& own) { return own.group->mode; });
  add("rows", 'r', [](const GroupScore& own) { return std::to_string(own.group->responses.size()); });
  add("accuracy", 'r',
      [](const GroupScore& own) { return own.graded == 0 ? "-" : fmt::format("{:.1f}%", 100 * own.accuracy.mean); });
  add("95% interval", 'r', [](const GroupScore& own) {
    return own.graded == 0 ? "-" : fmt::format("{:.1f} to {:.1f}", 100 * own.accuracy.low, 100 * own.accuracy.high);
  });
  if (any([](const GroupScore& own) { return own.change.has_value(); }))
    add("change", 'r',
        [](const GroupScore& own) { return own.change ? format_change(own.change->interval, 1, 100) : "-"; });
  if (any([](const GroupScore& own) { return own.undecided > 0; }))
    add("undecided", 'r', [](const GroupScore& own) { return std::to_string(own.undecided); });
  if (any([](const GroupScore& own) { return own.group->hit_token_limit > 0; }))
    add("cut", 'r', [](const GroupScore& own) { return std::to_string(own.group->hit_token_limit); });
  add("kept per head", 'r', [](const GroupScore& own) { return fmt::format("{:.1f}", own.group->kept_per_head); });
  add("cache", 'r', [](const GroupScore& own) { return format_bytes(std::llround(own.group->cache_bytes)); });
  if (any([](const GroupScore& own) { return own.group->unanswered > 0; }))
    add("not answered", 'r', [](const GroupScore& own) { return std::to_string(own.group->unanswered); });
  if (any([](const GroupScore& own) { return own.group->unverified > 0; }))
    add("unverified", 'r', [](const GroupScore& own) { return std::to_string(own.group->unverified); });
  if (any([](const GroupScore& own) { return !own.group->distinction.empty(); }))
    add("settings", 'l', [](const GroupScore& own) { return own.group->label(); });
  return table;
}

std::filesystem::path write_score_report(std::span<const GroupScore> scores, const std::filesystem::path& folder,
                                         const Inputs& inputs) {
  for (const char* const name : {page_name, chart_name, grades_name}) inputs.check_output(folder / name);
  const std::map<std::string, Scores> by_mode = graded_by_mode(scores);
  write_atomically(folder / page_name, page_of(scores));
  write_atomically(folder / chart_name,
                   accuracy_chart(by_mode.empty() ? Scores() : by_mode.begin()->second).svg(/*standalone=*/true));
  write_atomically(folder / grades_name, grades_of(scores));
  return folder / page_name;
}

bool is_score_report(const std::filesystem::path& file) {
  const std::filesystem::path name = file.filename();
  return name == page_name || name == chart_name || name == grades_name;
}

}  // namespace kvpress::detail
