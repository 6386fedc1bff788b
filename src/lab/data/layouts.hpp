#pragma once

#include "data/references.hpp"

// Where the records of RULER, LongBench and their kin keep their question, their answers and their task.
namespace kvpress::detail {

/// What the model reads of a record. The question has the record's choices.
struct Passage {
  std::string context;
  std::string question;
};

Passage passage_of(const Record& record);
/// Whether the record has a question about a context, in a layout that passage_of() knows.
bool is_passage(const Record& record);

/// Its `task`, or LongBench's `dataset`. Else empty.
std::string task_of(const Record& record);
/// RULER's own files name their task only by their folder or their name. This gives it to a record that has none.
void adopt_path_task(Record& record, const std::filesystem::path& file);
/// Whether only the task, which the record lacks, could say if its outputs are alternatives.
bool needs_task(const Record& record);
/// Equal for records that ask about one context or patient, and for repeats of one `problem`: for the intervals.
size_t cluster_of(const Record& record, std::string_view problem);

/// The record's `answers`, or only their texts if they come with their places, as in SQuAD. Null if it has none.
Json plain_answers(const Record& record);

/// False for the tasks that LongBench scores by likeness, such as summaries.
bool can_be_matched(const Record& record);
/// Throws unless can_be_matched().
Matching matching_of(const Record& record, std::span<const std::string> references);

}  // namespace kvpress::detail
