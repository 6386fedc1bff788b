#pragma once

#include "sweep/samples.hpp"

// Synthetic samples in the manner of RULER (https://arxiv.org/abs/2404.06654).
namespace kvpress::detail {

struct TaskOptions {
  static constexpr int64_t most_distractors = 500;

  int64_t context_tokens = 0;  ///< Of each sample, roughly
  int64_t first = 0;           ///< The samples below it exist already, and are left out.
  int64_t count = 0;           ///< With those
  uint64_t seed = 0;
  /// Facts of the same kind as those that are asked for, so that these do not stand out. They get at most half of the
  /// filler's room.
  int64_t distractors = 0;
  std::span<const std::string> haystack;  ///< From split_sentences(). If there are any, they are the filler.
};

/// Throws for an unknown task.
std::string task_name(std::string_view typed);

std::vector<Sample> generate_samples(const Pipeline& pipeline, const std::string& task, const TaskOptions& options);

/// Cuts a text where a fact may go. A piece that ends a line keeps its line break, or two for a paragraph's end.
std::vector<std::string> split_sentences(std::string_view text);

}  // namespace kvpress::detail
