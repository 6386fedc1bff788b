#pragma once

#include <kvpress/reasoning/teacher_student.hpp>

#include "core/json.hpp"

// What the teacher and the student share.
namespace kvpress::detail {

/// Whether some rows are a whole job, or only a rank's share or what a stopped run has left. A whole job of which no
/// row fits the model is an error. A part may well hold only rows that are too long.
enum class Portion { whole_job, part };

/// A row, and the index of the method to do it with. The teacher has only one.
struct Lesson {
  const reasoning::Row* row;
  size_t method = 0;
};
using LessonSink = std::function<void(size_t method, const reasoning::Row& row, std::span<const std::string> warnings)>;

/// Each row with the first method.
std::vector<Lesson> all_lessons(std::span<const reasoning::Row> rows);

/// run_teacher() and run_student(), for either portion and several methods. Lessons of one row should be neighbours.
void teach(const Pipeline& pipeline, std::span<const Lesson> lessons, const reasoning::TeacherOptions& options,
           const LessonSink& sink, Portion portion);
void study(const Pipeline& pipeline, std::span<const Lesson> lessons, std::span<const reasoning::Method> methods,
           const reasoning::StudentOptions& options, const LessonSink& sink, Portion portion);

/// Why a row of so many tokens cannot run. Empty if it can.
std::string length_obstacle(const Model& model, size_t tokens);

/// Returns the lessons that have no `obstacle`. Each other one goes to the sink at once, with its method's `metas` and
/// no reply.
std::vector<Lesson> runnable_lessons(std::span<const Lesson> lessons,
                                     const std::function<std::string(const Lesson&)>& obstacle,
                                     std::span<const OrderedJson> metas, const LessonSink& sink, Portion portion);

void generate_each(const Model& model, size_t count, int64_t batch_size,
                   const std::function<GenerationRequest(size_t)>& start,
                   const std::function<void(int64_t, Generation)>& done);

}  // namespace kvpress::detail
