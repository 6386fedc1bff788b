#pragma once

#include "reasoning/meta.hpp"
#include "reasoning/stored_references.hpp"

namespace kvpress::detail {

/// What the rows of different groups have in common if they can be compared: the index, the prompt, and a student's
/// trace.
using RowKey = std::tuple<int64_t, std::string_view, std::string_view>;

/// The rows that make one line of `kvpress score`: one method at one budget under one set of settings, from all ranks.
struct ScoreGroup {
  static constexpr std::string_view with_prompt = " with the prompt";

  RankCoverage coverage;
  bool is_student = false;
  std::string method;  ///< It ends with `with_prompt` if the prompt was compressed too.
  int64_t mem_len = 0;
  std::string mode;
  std::string model;
  Json settings;
  Json distinction = Json::object();  ///< The settings that tell it from the other groups.

  /// Each row, with the part of its reply that is graded.
  std::vector<std::pair<reasoning::Row, std::string>> responses;
  int64_t unanswered = 0;  ///< Rows that did not fit the model. Their responses are empty.
  int64_t hit_token_limit = 0;
  int64_t unverified = 0;    ///< Rows that kvpress stored without all their digests
  double kept_per_head = 0;  ///< The means over the answered rows
  double cache_bytes = 0;
  StoredDoubts doubts;

  /// The distinction, as "cache_dtype=int4 seed=1".
  std::string label() const;
  RowKey key_of(const reasoning::Row& row) const {
    return {row.index, row.prompt, is_student ? std::string_view(row.think) : std::string_view()};
  }
};

struct Scoreboard {
  std::vector<ScoreGroup> groups;
  std::vector<std::filesystem::path> own_outputs;  ///< Files that `score` wrote, which a glob caught. They are skipped.
  bool has_repeats = false;                        ///< Some rows were given twice, and count once.
};

Scoreboard read_scoreboard(std::span<const std::filesystem::path> files, const std::string& mode,
                           const std::string& encoding);

/// For a mode that has an official grader: that program's input, and the ending of its file's name.
struct GraderInput {
  std::string text;
  std::string suffix;
};
std::optional<GraderInput> grader_input(const ScoreGroup& group);

}  // namespace kvpress::detail
