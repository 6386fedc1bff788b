#pragma once

#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <vector>

// The files of the teacher/student pipeline. docs/formats.md describes them.
namespace kvpress::reasoning {

/// A problem, and what the teacher and the student made of it.
struct Row {
  int64_t index = 0;   ///< Among the problems. It seeds the row, and stays with it from teacher to student.
  std::string place;   ///< The file and the line, for errors.
  std::string mode;    ///< math, ifeval, medcalc, medxpertqa, ruler or livecodebench
  std::string prompt;  ///< The user's message. Empty if a trace came without its problem.
  std::string think;
  std::string teacher_text;
  std::string student_text;
  std::string answer = R"("")";  ///< The reference, as JSON
  std::string input = "{}";      ///< The problem's fields, as JSON
  std::string meta = "{}";       ///< Settings, token counts and why generation stopped, as JSON

  /// As one line of an output file.
  std::string json() const;
};

/// Reads and checks a whole set of problems: JSON Lines, a JSON array or CSV. Without a `mode`, the fields decide, and
/// then the file's name. `encoding` is as for read_text_file().
std::vector<Row> read_problems(const std::filesystem::path& file, const std::string& mode = "",
                               const std::string& encoding = "");

/// Reads rows that have at least `think`. Rank files come back merged, in the order of their problems.
std::vector<Row> read_traces(std::span<const std::filesystem::path> files, const std::string& mode = "",
                             const std::string& encoding = "");

/// One of several processes that share the rows.
struct Rank {
  int64_t rank = 0;
  int64_t world_size = 1;
  int64_t local_rank = 0;
  int64_t local_size = 1;

  /// From the variables of torchrun, Open MPI, MPICH or Slurm's srun.
  static Rank from_environment();
};

}  // namespace kvpress::reasoning
