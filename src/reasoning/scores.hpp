#pragma once

#include "core/notify.hpp"
#include "grading/intervals.hpp"
#include "reasoning/scoreboard.hpp"

namespace kvpress::detail {

struct GroupScore {
  size_t graded = 0;
  Interval accuracy;                                  ///< It means nothing if none were graded.
  std::optional<std::filesystem::path> grader_input;  ///< Written for a mode that has an official grader

  /// The line of `kvpress score --json`.
  OrderedJson json(const ScoreGroup& group) const;
};

/// Grades groups, and writes the input of the official graders, each under a name of its own.
class GroupGrader {
 public:
  explicit GroupGrader(std::filesystem::path folder) : folder_(std::move(folder)) {}

  GroupScore score(const ScoreGroup& group, const Notify& warn);

 private:
  std::filesystem::path write(const GraderInput& input, const ScoreGroup& group);

  std::filesystem::path folder_;
  std::set<std::string> names_taken_;
};

}  // namespace kvpress::detail
