#pragma once

#include <kvpress/press/registry.hpp>

#include "core/notify.hpp"
#include "reasoning/rows.hpp"
#include "report/results.hpp"
#include "report/table.hpp"
#include "store/inputs.hpp"

// `kvpress score`, in its steps: group the rows, grade them, and write the files.
namespace kvpress::detail {

/// One line of scores: one method at one budget under one set of settings, from all ranks. Once it is graded, it has an
/// outcome for each row.
struct Score : Result {
  static constexpr std::string_view with_prompt = " with the prompt";

  std::string mode;
  bool is_student = false;
  std::string method;  ///< It ends with `with_prompt` if the prompt was compressed too.
  int64_t mem_len = 0;
  Json settings;
  Json distinction = Json::object();  ///< The settings that tell it from the other lines
  std::vector<StoredRow> rows;

  std::string name;    ///< The method in brief, without its budget
  int64_t budget = 0;  ///< mem_len, or that of a teacher's press. 0 if it has no use for one.
  std::string baseline;
  Difference change;                   ///< From that, if it has pairs
  std::filesystem::path grader_input;  ///< Written for a mode that has an official grader

  std::string model() const { return Field(settings, "settings")["model"].text_or(""); }
  /// The distinction, as "cache_dtype=int4 seed=1".
  std::string label() const;
  bool is_graded() const { return count(&Outcome::is_graded) > 0; }
  /// The line of `kvpress score --json`.
  OrderedJson json() const;
};

struct Scoreboard {
  std::vector<std::filesystem::path> files;
  Inputs inputs;  ///< Without those that `score` wrote itself, which a glob has caught
  std::vector<Score> scores;
};

Scoreboard read_scoreboard(std::vector<std::filesystem::path> files, const std::string& mode,
                           const std::string& encoding, const Notify& note, const Notify& warn);

/// Each line is compared with the method `baseline`: by default `full` for students, and for teachers the one without a
/// press.
void grade_scoreboard(Scoreboard& board, const std::string& baseline, const Registry& registry, const Notify& warn);

/// Rows of kvpress 0.1 and of other tools hold their references as the data file had them. This reads those of one
/// line together, as read_problems() would. Where that would refuse them, a row loses its reference or gets a second
/// reading, since a finished run must still be scored. Another tool's rows with two readings are refused.
/// Returns the second readings, by their rows' places.
std::map<size_t, reasoning::Row> settle_references(std::span<StoredRow> rows, const Notify& warn);

/// For the modes that only their official graders can judge.
void write_grader_inputs(std::span<Score> scores, const std::filesystem::path& folder, const Notify& note);
ResultTable score_table(std::span<const Score> scores);
/// Writes the page, its first chart, and each row's grade. Returns the page. Writes nothing if one of them is an input.
std::filesystem::path write_score_report(const Scoreboard& board, const std::filesystem::path& folder);
/// Whether it is one of those files, a grader's input, or what `score --json` printed.
bool is_score_output(const std::filesystem::path& file, const std::string& encoding);

}  // namespace kvpress::detail
