#pragma once

#include <kvpress/reasoning/teacher_student.hpp>

#include "store/driver.hpp"

namespace kvpress::detail {

/// One rank's share of a teacher's or a student's run. It stores its settings with each row, and resumes.
struct Job {
  RunSetup setup;
  std::vector<std::string> data;  ///< The teacher has one file.
  std::string mode;
  std::string encoding;
  std::filesystem::path out;  ///< The stem for rank_path()
};

void run_teacher_job(Job job, reasoning::TeacherOptions options, const Driver& driver);
void run_student_job(Job job, std::vector<reasoning::Method> methods, const reasoning::StudentOptions& options,
                     const Driver& driver);

}  // namespace kvpress::detail
