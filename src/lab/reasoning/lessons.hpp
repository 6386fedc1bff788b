#pragma once

#include <kvpress/reasoning/teacher_student.hpp>

// What the teacher and the student share.
namespace kvpress::detail {

/// A row, and the index of the method to do it with. The teacher has only one.
struct Lesson {
  const reasoning::Row* row;
  size_t method = 0;
  reasoning::Meta meta;  ///< Of the row that it will give
};

/// What the teacher or the student does with a lesson.
struct Role {
  /// Starts its meta. Returns why it cannot run, or else nothing.
  std::function<std::string(Lesson&)> prepare;
  /// Prefills it. The options are seeded for its row.
  std::function<GenerationRequest(Lesson&, const GenerateOptions&)> start;
  /// Puts the reply into the new row.
  std::function<void(const Generation&, reasoning::Row&)> finish;
};

struct Lessons {
  std::vector<Lesson> list;  ///< Those of one row should be neighbours.
  /// A whole job of which no row fits the model is an error. A rank's share, or what a stopped run has left, may well
  /// hold only rows that are too long.
  bool is_whole_job = true;
  std::function<void(size_t method, const reasoning::Row& row, std::span<const std::string> warnings)> sink;

  /// Each row with the first method.
  static Lessons of(std::span<const reasoning::Row> rows, const reasoning::RowSink& sink);

  /// Those that cannot run go to the sink at once, without a reply. The others are decoded in batches.
  void give(const Model& model, const Role& role, const GenerateOptions& options, int64_t batch_size);
};

/// run_teacher() and run_student(), for any lessons.
void teach(const Pipeline& pipeline, Lessons lessons, const reasoning::TeacherOptions& options);
void study(const Pipeline& pipeline, Lessons lessons, std::span<const reasoning::Method> methods,
           const reasoning::StudentOptions& options);

/// Why a row of so many tokens cannot run. Empty if it can.
std::string length_obstacle(const Model& model, int64_t tokens);
void record_cache(reasoning::Meta& meta, const Session& session);

}  // namespace kvpress::detail
