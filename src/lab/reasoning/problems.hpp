#pragma once

#include <kvpress/reasoning/files.hpp>

#include "data/records.hpp"

// From the records of a data set to problems, each with its mode, its prompt and its reference, and from
// replies to their grades.
namespace kvpress::detail {

/// `wanted` if it is given, else by the record's fields, else by the file's name, else math.
std::string choose_mode(const std::string& wanted, const Record& record, const std::filesystem::path& file);

/// read_problems(), for the records of `file`. A run that `resumes` has already read them in the plain way, in
/// which it goes on, so it refuses none as ambiguous.
std::vector<reasoning::Row> problems_of(std::vector<Record> records, const std::filesystem::path& file,
                                        const std::string& mode, bool resumes = false);

/// If so, no other can judge its replies.
inline bool has_official_grader(std::string_view mode) { return mode == "ifeval" || mode == "livecodebench"; }

bool has_problem(const Record& record);
std::string make_prompt(const std::string& mode, const Record& record);
/// Null if there is none.
Json reference_answer(const std::string& mode, const Record& record);
/// That, as a row holds it.
std::string answer_json(const Json& answer);
/// The problem's own fields.
Record input_of(const reasoning::Row& row);

/// A grade, and what a reader needs to check it.
struct Verdict {
  double grade = 0;
  std::string reference;      ///< Without a worked solution's steps
  std::string extracted;      ///< Empty if the reply has no answer, or if the grader reads all of it
  bool is_undecided = false;  ///< The reply leaves open which answer it gives. Its grade is then 0.
};

/// reasoning::grade(), for a reply that ended as the row's meta says.
std::optional<Verdict> judge(const reasoning::Row& row, std::string_view response);

}  // namespace kvpress::detail
