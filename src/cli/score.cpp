#include "cli/flags.hpp"
#include "cli/terminal.hpp"
#include "reasoning/reasoning.hpp"

namespace kvpress::cli {
namespace {

using detail::ScoreGroup;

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
    detail::GroupGrader grader(out_.empty() ? std::filesystem::path(files_[0]).parent_path()
                                            : std::filesystem::path(out_));
    for (const ScoreGroup& group : board.groups) report(group, grader.score(group, warn), table);
    if (!json_) table.show();
  }

 private:
  void report(const ScoreGroup& group, const detail::GroupScore& score, Table& table) const {
    if (score.grader_input)
      note(fmt::format("wrote {} for the official {} grader", score.grader_input->string(), group.mode));
    if (json_) print_json(score.json(group));

    const auto [mean, low, high] = score.accuracy;
    std::vector<std::string> cells{group.method,
                                   group.mem_len > 0 ? std::to_string(group.mem_len) : "-",
                                   group.mode,
                                   std::to_string(group.responses.size()),
                                   score.graded == 0 ? "-" : fmt::format("{:.1f}%", 100 * mean),
                                   score.graded == 0 ? "-" : fmt::format("{:.1f} to {:.1f}", 100 * low, 100 * high),
                                   fmt::format("{:.1f}", group.kept_per_head),
                                   format_bytes(std::llround(group.cache_bytes))};
    if (shows_unanswered_) cells.push_back(std::to_string(group.unanswered));
    if (shows_settings_) cells.push_back(group.label());
    table.add(std::move(cells));
  }

  std::vector<std::string> files_;
  std::string mode_;
  std::string encoding_;
  std::string out_;
  bool json_ = false;
  bool shows_unanswered_ = false;
  bool shows_settings_ = false;
};

}  // namespace

void add_score(CLI::App& program) { add_command<Score>(program, "score", "Grade the output of teacher and student"); }

}  // namespace kvpress::cli
