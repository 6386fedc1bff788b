#pragma once

#include <kvpress/reasoning/teacher_student.hpp>

#include "store/driver.hpp"

namespace kvpress::detail {

/// One rank's share of a teacher's or a student's run. It stores its settings with each row, and resumes.
struct RankJob {
  RunSetup setup;
  std::string mode;
  std::string encoding;
  std::filesystem::path out;  ///< As for rank_path()
  reasoning::Rank rank;
};

/// read_problems(), for this job.
std::vector<reasoning::Row> read_job_problems(const RankJob& job, const std::string& data);

/// `problems` are those of the file `data`.
void run_teacher_job(const RankJob& asked, const std::string& data, std::span<const reasoning::Row> problems,
                     reasoning::TeacherOptions options, const Driver& driver);

/// read_traces(), with warnings of traces that lack their problem and of a teacher's output that is not whole.
std::vector<reasoning::Row> read_teacher_output(std::span<const std::string> data, const std::string& mode,
                                                const std::string& encoding, const Notify& warn);

/// `traces` are those of the files `data`.
void run_student_job(const RankJob& asked, const std::vector<std::string>& data, std::span<const reasoning::Row> traces,
                     std::vector<reasoning::Method> methods, const reasoning::StudentOptions& options,
                     const Driver& driver);

}  // namespace kvpress::detail
