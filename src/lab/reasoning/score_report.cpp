#include <set>

#include "core/files.hpp"
#include "reasoning/scores.hpp"
#include "report/page.hpp"
#include "text/unicode.hpp"

namespace kvpress::detail {
namespace {

constexpr const char* page_name = "scores.html";
constexpr const char* chart_name = "accuracy.svg";
constexpr const char* grades_name = "grades.json";

using Scores = std::vector<const Score*>;

Chart accuracy_chart(const Scores& scores) {
  const bool any_budget = std::ranges::any_of(scores, [](const Score* score) { return score->budget > 0; });
  Chart chart{
      .x_label = any_budget ? "budget (entries a head)" : "no budget", .y_label = "accuracy (%)", .grouped_x = true};
  for (const Score* const score : scores) {
    const auto [mean, low, high] = score->score();
    if (score->budget == 0 && any_budget) {
      chart.levels.push_back({score->title, 100 * mean});
      continue;
    }
    chart.add(std::string(trim(score->name + " " + score->label())),
              {.x = static_cast<double>(score->budget),
               .y = 100 * mean,
               .tooltip = fmt::format("{}: {:.1f}%", score->title, 100 * mean),
               .bar = std::pair(100 * low, 100 * high)});
  }
  return chart;
}

/// Those of one role, with their baselines in front.
std::vector<const Result*> peers_among(Scores scores, bool of_students) {
  std::erase_if(scores, [&](const Score* score) { return score->is_student != of_students; });
  std::set<std::string> baselines;
  for (const Score* const score : scores) baselines.insert(score->baseline);
  std::ranges::stable_partition(scores, [&](const Score* score) { return baselines.contains(score->title); });
  return {scores.begin(), scores.end()};
}

/// A JSON array with an item on each line.
std::string grades_of(std::span<const Score> scores) {
  std::string lines;
  for (const Score& score : scores) {
    for (const Outcome& outcome : score.outcomes) {
      if (!outcome.is_graded) continue;
      lines += lines.empty() ? "\n" : ",\n";
      lines += dump({{"method", score.method},
                     {"mem_len", score.mem_len},
                     {"mode", score.mode},
                     {"differs_in", score.distinction},
                     {"row", outcome.item->index},
                     {"reference", outcome.item->reference},
                     {"extracted", outcome.extracted},
                     {"grade", outcome.is_undecided ? Json() : Json(outcome.score)}});
    }
  }
  return "[" + lines + "\n]\n";
}

}  // namespace

OrderedJson Score::json() const {
  OrderedJson line{{"method", method},
                   {"mem_len", mem_len},
                   {"mode", mode},
                   {"model", model()},
                   {"rows", outcomes.size()},
                   {"graded", count(&Outcome::is_graded)},
                   {"undecided", count(&Outcome::is_undecided)},
                   {"unverified", count(&Outcome::is_unverified)},
                   {"unanswered", count(&Outcome::is_skipped)},
                   {"hit_token_limit", hit_token_limit()},
                   {"accuracy", nullptr},
                   {"kept_per_head", mean(&Outcome::kept_per_head)},
                   {"cache_bytes", mean(&Outcome::cache_bytes)}};
  if (is_graded()) add_interval(line, "accuracy", score());
  if (change.pairs > 0) {
    line.update({{"baseline", baseline}, {"paired_rows", change.pairs}});
    add_interval(line, "accuracy_change", change.interval);
  }
  if (!grader_input.empty()) line["grader_input"] = grader_input.string();
  line.update({{"differs_in", distinction}, {"settings", settings}});
  return line;
}

ResultTable score_table(std::span<const Score> scores) {
  const auto budget = [](const Score& own) {
    const int64_t shown = std::max(own.mem_len, own.budget);
    return shown > 0 ? std::to_string(shown) : "-";
  };
  const auto accuracy = [](const Score& own) {
    return own.is_graded() ? fmt::format("{:.1f}%", 100 * own.score().mean) : "-";
  };
  const auto interval = [](const Score& own) {
    return own.is_graded() ? fmt::format("{:.1f} to {:.1f}", 100 * own.score().low, 100 * own.score().high) : "-";
  };
  const auto change = [](const Score& own) {
    return own.change.pairs > 0 ? format_change(own.change.interval, 1, 100) : "-";
  };
  ResultTable table;
  table.add("method", 'l', scores, &Score::name);
  table.add("mem_len", 'r', scores, budget);
  table.add("mode", 'l', scores, &Score::mode);
  table.add("rows", 'r', scores, [](const Score& own) { return own.outcomes.size(); });
  table.add("accuracy", 'r', scores, accuracy);
  table.add("95% interval", 'r', scores, interval);
  table.add("change", 'r', scores, change, "-");
  table.add("undecided", 'r', scores, count_cell(&Outcome::is_undecided), "0");
  table.add("cut", 'r', scores, &Result::hit_token_limit, "0");
  table.add("kept per head", 'r', scores, mean_cell(&Outcome::kept_per_head, 1));
  table.add("cache", 'r', scores, cache_cell);
  table.add("not answered", 'r', scores, count_cell(&Outcome::is_skipped), "0");
  table.add("unverified", 'r', scores, count_cell(&Outcome::is_unverified), "0");
  table.add("settings", 'l', scores, &Score::label, "");
  return table;
}

std::filesystem::path write_score_report(const Scoreboard& board, const std::filesystem::path& folder) {
  for (const char* const name : {page_name, chart_name, grades_name}) board.inputs.check_output(folder / name);
  std::map<std::string, Scores> by_mode;
  for (const Score& score : board.scores) {
    if (score.is_graded()) by_mode[score.mode].push_back(&score);
  }
  Page page;
  for (const auto& [mode, own] : by_mode)
    page.add("Accuracy against budget: " + mode, "Bars are 95% intervals.", accuracy_chart(own));
  page.add(
      "Results",
      "A change is in points, row by row. If its interval holds 0, it may be noise. The column <i>cut</i> counts the "
      "replies that hit the token limit. An <i>undecided</i> reply leaves open which answer it gives, and does not "
      "count as right.",
      score_table(board.scores));
  for (const auto& [mode, own] : by_mode) {
    page.add_answers("Students' answers: " + mode, peers_among(own, /*of_students=*/true));
    page.add_answers("Teachers' answers: " + mode, peers_among(own, /*of_students=*/false));
  }
  page.write(folder / page_name, "Scores of teachers and students");
  write_atomically(folder / chart_name,
                   accuracy_chart(by_mode.empty() ? Scores() : by_mode.begin()->second).svg(/*standalone=*/true));
  write_atomically(folder / grades_name, grades_of(board.scores));
  return folder / page_name;
}

bool is_score_output(const std::filesystem::path& file, const std::string& encoding) {
  if (std::error_code error; !is_regular_file(file, error)) return false;
  if (file.filename() == page_name || file.filename() == chart_name || file.filename() == grades_name) return true;
  const Json first = read_records(file, encoding).front().fields;
  const auto has = [&](const char* one, const char* other) { return first.contains(one) && first.contains(other); };
  const bool is_ifeval_input = has("prompt", "response") && first.contains("key") && first.size() == 3;
  return !first.contains("think") && (is_ifeval_input || has("question_id", "code_list") || has("graded", "accuracy"));
}

}  // namespace kvpress::detail
