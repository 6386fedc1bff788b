#pragma once

#include <kvpress/reasoning/teacher_student.hpp>

namespace kvpress::detail {

/// Whether some rows are a whole job, or only a rank's share or what a stopped run has left. A whole job of which no
/// row fits the model is an error. A part may well hold only rows that are too long.
enum class Portion { whole_job, part };

/// run_teacher() and run_student(), for either portion.
void teach(const Pipeline& pipeline, std::span<const reasoning::Row> problems, const reasoning::TeacherOptions& options,
           const reasoning::RowSink& sink, Portion portion);
void study(const Pipeline& pipeline, std::span<const reasoning::Row> traces, const reasoning::StudentOptions& options,
           const reasoning::RowSink& sink, Portion portion);

}  // namespace kvpress::detail
