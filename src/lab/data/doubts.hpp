#pragma once

#include "data/choices.hpp"

namespace kvpress::detail {

/// A record whose references can be read in two ways.
struct Doubt {
  size_t record = 0;    ///< Its place among those that were given
  std::string message;  ///< With the cause, the line and the way out
  /// The reading other than the plain one: references in place of its own, or a task for it
  std::vector<std::string> other_references;
  std::string other_task;
};

/// In one file's records: "8,5" where nothing tells if it is one number or two, and outputs that may be all required
/// or alternatives.
std::vector<Doubt> doubts_in(std::span<const AnsweredRecord> answered);

/// Throws for the first of those.
void refuse_doubts(std::span<const AnsweredRecord> answered);

}  // namespace kvpress::detail
