#pragma once

#include "pipeline/data/references.hpp"

// Where the rows of RULER, LongBench and their kin keep their question, their choices and their task.
namespace kvpress::detail {

/// What the model reads of a row. The question has the row's choices.
struct Passage {
  std::string context;
  std::string question;
};

Passage passage_of(const Record& record);
/// Whether the row has a question about a context, in a layout that passage_of() knows.
bool is_passage(const Record& record);

/// `question`, and the row's choices unless it lists them itself.
std::string with_choices(std::string question, const Record& record);
/// "B" for "b", "(B)" or "B.".
std::string choice_label(std::string_view reference);

/// Its `task`, or LongBench's `dataset`. Else empty.
std::string task_of(const Record& record);
/// RULER's own files name their task only by their folder. This gives it to a row that has none.
void adopt_folder_task(Record& record, const std::filesystem::path& file);

/// False for the tasks that LongBench scores by likeness, such as summaries.
bool can_be_matched(const Record& record);
/// Throws unless can_be_matched().
Matching matching_of(const Record& record, std::span<const std::string> references);

}  // namespace kvpress::detail
