#include "cli/flags.hpp"
#include "cli/terminal.hpp"
#include "reasoning/score_report.hpp"

namespace kvpress::cli {
namespace {

class Score {
 public:
  void add_flags(CLI::App& app) {
    app.add_option("files", files_, "Output of teacher or student, from any number of ranks and methods")->required();
    app.add_option("--mode", mode_, "For files that do not state theirs");
    add_encoding_flag(app, encoding_);
    app.add_option("--out", out_,
                   "For the page, the grades and the official graders' input; by default the first file's folder");
    app.add_option("--baseline", baseline_,
                   "The method that changes are measured from; by default the uncompressed one");
    app.add_flag("--json", json_, "Print one JSON line for each method and budget");
  }

  void run() {
    const detail::Scoreboard board =
        detail::read_scoreboard(std::vector<std::filesystem::path>(files_.begin(), files_.end()), mode_, encoding_);
    for (const std::filesystem::path& file : board.own_outputs)
      note("skipped " + file.string() + ", which score wrote");
    if (board.has_repeats) warn("some rows are given twice, and count once");

    const std::filesystem::path folder =
        out_.empty() ? std::filesystem::path(files_[0]).parent_path() : std::filesystem::path(out_);
    const std::vector<detail::GroupScore> scores =
        detail::score_groups(board.groups, {.folder = folder, .baseline = baseline_}, builtin_presses(), warn);
    for (const detail::GroupScore& score : scores) {
      if (score.grader_input)
        note(fmt::format("wrote {} for the official {} grader", score.grader_input->string(), score.group->mode));
      if (json_) print_json(score.json());
    }
    if (!json_) show(detail::score_table(scores));
    if (std::ranges::any_of(scores, &detail::GroupScore::graded)) write_report(board, scores, folder);
  }

 private:
  /// Results may lie in a folder that is not ours to write to.
  void write_report(const detail::Scoreboard& board, std::span<const detail::GroupScore> scores,
                    const std::filesystem::path& folder) const {
    detail::Inputs inputs;
    for (const std::string& file : files_) {
      if (std::ranges::count(board.own_outputs, std::filesystem::path(file)) == 0) inputs.add(file);
    }
    try {
      note("wrote " + detail::write_score_report(scores, folder, inputs).string());
    } catch (const Error& error) {
      if (!out_.empty()) throw;
      warn(fmt::format("{}; --out names another folder for the page", error.what()));
    }
  }

  std::vector<std::string> files_;
  std::string mode_;
  std::string encoding_;
  std::string out_;
  std::string baseline_;
  bool json_ = false;
};

}  // namespace

void add_score(CLI::App& program) { add_command<Score>(program, "score", "Grade the output of teacher and student"); }

}  // namespace kvpress::cli
