#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <span>
#include <string>
#include <vector>

// The files of the teacher/student pipeline. docs/contributing/formats.md describes them.
namespace kvpress::reasoning {

/// How a row's reply came about. A row from another tool may leave any of it open.
struct Meta {
  enum class Role { unknown, teacher, student };

  Role role = Role::unknown;
  std::string method;  ///< A student's
  int64_t mem_len = 0;
  std::string skip_reason;  ///< Why the row did not fit the model, if so. It then has no reply.
  std::optional<bool> hit_token_limit;
  std::optional<bool> think_tags;  ///< The trace stood between them. If not, it is the teacher's whole reply.
  bool truncated = false;          ///< The teacher's trace was cut off.
  int64_t prompt_tokens = 0;
  int64_t think_tokens = 0;
  int64_t generated_tokens = 0;
  double kept_per_head = 0;  ///< The student's after compression, the teacher's at the end
  int64_t cache_bytes = 0;
  int64_t batch_size = 0;
};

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
  Meta meta;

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

}  // namespace kvpress::reasoning
