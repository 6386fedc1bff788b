#pragma once

// Forwards to a moved header.
#include <kvpress/pipeline/rows.hpp>
#include <kvpress/reasoning/teacher_student.hpp>

namespace kvpress {

using reasoning::grade;
using reasoning::Method;
using reasoning::RowSink;
using reasoning::run_student;
using reasoning::run_teacher;
using reasoning::StudentOptions;
using reasoning::TeacherOptions;

}  // namespace kvpress
