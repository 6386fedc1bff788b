#pragma once

#include <kvpress/press/registry.hpp>

#include "core/notify.hpp"
#include "grading/intervals.hpp"
#include "reasoning/scoreboard.hpp"
#include "reasoning/verdict.hpp"

namespace kvpress::detail {

struct GroupScore {
  /// The difference from another group, over the rows that both have.
  struct Change {
    std::string baseline;
    size_t pairs = 0;
    Interval interval;
  };

  const ScoreGroup* group;
  std::string name;                              ///< The method in brief, without its budget
  int64_t budget = 0;                            ///< mem_len, or that of a teacher's press. 0 if it has no use for one.
  std::vector<std::optional<Verdict>> verdicts;  ///< For each of the group's responses
  size_t graded = 0;
  size_t undecided = 0;  ///< Among the graded ones. They are not right.
  Interval accuracy;     ///< It means nothing if none were graded.
  std::optional<Change> change;
  std::optional<std::filesystem::path> grader_input;  ///< Written for a mode that has an official grader

  /// With the budget, and the settings that tell it from other groups.
  std::string title() const;
  /// The line of `kvpress score --json`.
  OrderedJson json() const;
};

struct ScoreOptions {
  std::filesystem::path folder;  ///< For the official graders' input
  /// The method that others are compared with. By default `full` for students, and for teachers the one without a
  /// press.
  std::string baseline;
};

/// `groups` must outlive the result.
std::vector<GroupScore> score_groups(std::span<const ScoreGroup> groups, const ScoreOptions& options,
                                     const Registry& registry, const Notify& warn);

}  // namespace kvpress::detail
