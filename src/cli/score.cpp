#include <kvpress/reasoning/teacher_student.hpp>

#include "cli/flags.hpp"
#include "cli/terminal.hpp"
#include "core/files.hpp"
#include "grading/intervals.hpp"
#include "reasoning/scoreboard.hpp"

namespace kvpress::cli {
namespace {

using detail::ScoreGroup;

/// For messages.
std::string name_of(const ScoreGroup& group) {
  std::string name = group.method;
  if (group.mem_len > 0) name += fmt::format(" at mem_len {}", group.mem_len);
  return group.distinction.empty() ? name : fmt::format("{} ({})", name, group.label());
}

class Score {
 public:
  void add_flags(CLI::App& app) {
    app.add_option("files", files_, "Output of teacher or student, from any number of ranks and methods")->required();
    app.add_option("--mode", mode_, "For files that do not state theirs");
    add_encoding_flag(app, encoding_);
    app.add_option("--out", out_, "The folder for the official graders' input; by default that of the first file");
    app.add_flag("--json", json_, "Print one JSON line for each method and budget");
  }

  void run() {
    const detail::Scoreboard board =
        detail::read_scoreboard(std::vector<std::filesystem::path>(files_.begin(), files_.end()), mode_, encoding_);
    for (const std::filesystem::path& file : board.own_outputs)
      note("skipped " + file.string() + ", which score wrote");
    if (board.has_repeats) warn("some rows are given twice, and count once");

    shows_unanswered_ = std::ranges::any_of(board.groups, [](const ScoreGroup& group) { return group.unanswered > 0; });
    shows_settings_ = std::ranges::any_of(board.groups, [](const ScoreGroup& group) { return !group.label().empty(); });
    std::vector<std::string> header{"method",   "mem_len",      "mode",          "rows",
                                    "accuracy", "95% interval", "kept per head", "cache"};
    if (shows_unanswered_) header.emplace_back("not answered");
    if (shows_settings_) header.emplace_back("settings");
    Table table(header, std::string("lrlrrrrr") + (shows_unanswered_ ? "r" : "") + (shows_settings_ ? "l" : ""));
    for (const ScoreGroup& group : board.groups) report(group, table);
    if (!json_) table.show();
  }

 private:
  void report(const ScoreGroup& group, Table& table) {
    if (const std::string gaps = group.coverage.gaps(); !gaps.empty()) warn(name_of(group) + ": " + gaps);
    if (group.unanswered > 0) {
      warn(fmt::format("{}: {} of {} rows were not answered, as they were too long for the model; they count as wrong",
                       name_of(group), group.unanswered, group.responses.size()));
    }
    for (const std::string& warning : group.warnings) warn(warning);
    std::vector<double> scores;
    for (const auto& [row, response] : group.responses) {
      if (const auto score = grade(row, response)) scores.push_back(*score);
    }
    OrderedJson line{{"method", group.method},
                     {"mem_len", group.mem_len},
                     {"mode", group.mode},
                     {"model", group.model},
                     {"rows", group.responses.size()},
                     {"graded", scores.size()},
                     {"unanswered", group.unanswered},
                     {"accuracy", nullptr},
                     {"kept_per_head", group.kept_per_head},
                     {"cache_bytes", group.cache_bytes}};
    const auto [mean, low, high] = detail::score_interval(scores);
    if (!scores.empty()) line.update({{"accuracy", mean}, {"accuracy_low", low}, {"accuracy_high", high}});
    if (const std::optional<detail::GraderInput> input = detail::grader_input(group)) {
      line["grader_input"] = write(*input, group);
    } else if (scores.size() < group.responses.size()) {
      warn("some rows have no reference answer, and are not graded");
    }
    line.update({{"differs_in", group.distinction}, {"settings", group.settings}});
    if (json_) print_json(line);

    std::vector<std::string> cells{group.method,
                                   group.mem_len > 0 ? std::to_string(group.mem_len) : "-",
                                   group.mode,
                                   std::to_string(group.responses.size()),
                                   scores.empty() ? "-" : fmt::format("{:.1f}%", 100 * mean),
                                   scores.empty() ? "-" : fmt::format("{:.1f} to {:.1f}", 100 * low, 100 * high),
                                   fmt::format("{:.1f}", group.kept_per_head),
                                   format_bytes(std::llround(group.cache_bytes))};
    if (shows_unanswered_) cells.push_back(std::to_string(group.unanswered));
    if (shows_settings_) cells.push_back(group.label());
    table.add(std::move(cells));
  }

  /// Returns the file's path.
  std::string write(const detail::GraderInput& input, const ScoreGroup& group) {
    std::string name = fmt::format("{}.{}.{}", group.mode, group.method.substr(0, 100), group.mem_len);
    if (!group.distinction.empty()) name += "." + group.label().substr(0, 60);
    std::ranges::replace_if(name, [](unsigned char c) { return std::isalnum(c) == 0 && c != '.'; }, '_');
    while (!written_.insert(name).second) name += '_';
    const std::filesystem::path folder =
        out_.empty() ? std::filesystem::path(files_[0]).parent_path() : std::filesystem::path(out_);
    const std::filesystem::path file = folder / (name + input.suffix);
    detail::write_atomically(file, input.text);
    note(fmt::format("wrote {} for the official {} grader", file.string(), group.mode));
    return file.string();
  }

  std::vector<std::string> files_;
  std::string mode_;
  std::string encoding_;
  std::string out_;
  bool json_ = false;
  bool shows_unanswered_ = false;
  bool shows_settings_ = false;
  std::set<std::string> written_;
};

}  // namespace

void add_score(CLI::App& program) { add_command<Score>(program, "score", "Grade the output of teacher and student"); }

}  // namespace kvpress::cli
