#include "cli/flags.hpp"
#include "cli/terminal.hpp"
#include "reasoning/scores.hpp"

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
    detail::Scoreboard board = detail::read_scoreboard({files_.begin(), files_.end()}, mode_, encoding_, note, warn);
    detail::grade_scoreboard(board, baseline_, builtin_presses(), warn);
    const std::filesystem::path folder = out_.empty() ? board.files[0].parent_path() : std::filesystem::path(out_);
    detail::write_grader_inputs(board.scores, folder, note);
    if (json_) {
      for (const detail::Score& score : board.scores) print_json(score.json());
    } else {
      show(detail::score_table(board.scores));
    }
    if (std::ranges::any_of(board.scores, &detail::Score::is_graded)) write_report(board, folder);
  }

 private:
  /// Results may lie in a folder that is not ours to write to.
  void write_report(const detail::Scoreboard& board, const std::filesystem::path& folder) const {
    try {
      note("wrote " + detail::write_score_report(board, folder).string());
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
