#include "sweep/samples.hpp"

#include <fmt/ranges.h>

#include "core/fail.hpp"
#include "data/doubts.hpp"
#include "data/layouts.hpp"
#include "reasoning/verdict.hpp"
#include "report/html.hpp"
#include "text/unicode.hpp"

namespace kvpress::detail {
namespace {

Sample read_sample(const Record& record, std::string task, std::vector<std::string> answers) {
  auto [context, question] = passage_of(record);
  Sample sample{.place = record.place,
                .task = std::move(task),
                .context = std::make_shared<std::string>(std::move(context)),
                .question = std::move(question),
                .answer_prefix = record.text_or_empty({"answer_prefix"}),
                .answers = std::move(answers)};
  if (const Field written = record.find({"answers"})) sample.written_answers = as_texts(written.json());
  sample.max_new_tokens = max_new_tokens_of(record).value_or(sample.max_new_tokens);
  sample.matching = matching_of(record, sample.answers);
  sample.cluster = cluster_of(record, *sample.context);
  return sample;
}

}  // namespace

std::vector<std::string> answers_of(const Record& record) {
  const Field field = record.find({"answer", "answers", "outputs", "gt", "label"});
  if (!field) field.refuse("is missing or empty, so the row cannot be scored");
  const bool is_plural = !record.find({"answer"}) && record.find({"answers"});
  const Json answer = is_plural ? plain_answers(record) : field.json();
  check_references(is_plural ? Field(answer, record.place + ", answers") : field);
  std::vector<std::string> answers = references_in(record, answer);
  if (answers.empty()) field.refuse("is an empty list, or holds only blanks, so the row cannot be scored");
  return answers;
}

std::optional<int64_t> max_new_tokens_of(const Record& record) {
  const Field limit = record.find({"max_new_tokens"});
  if (!limit) return std::nullopt;
  if (!limit.is_text()) return limit.integer(1);
  // A table holds it as text, and pandas writes 41 as 41.0.
  const Json number = Json::parse(limit.text(), nullptr, /*allow_exceptions=*/false);
  return Field(number, record.place + ", max_new_tokens").integer(1);
}

std::optional<double> Sample::score(std::string_view reply) const { return matching.score(answers, reply); }

Overlap Sample::overlap(std::string_view reply) const {
  if (matching.by == Matching::By::choice) {
    const double picked = score(reply).value_or(0);
    return {.exact_match = picked, .f1 = picked};
  }
  const std::vector together{fmt::to_string(fmt::join(answers, " "))};
  return overlap_with(matching.any ? answers : together, matching.graded_part(reply));
}

AnsweredSample Sample::for_page(int64_t index) const {
  constexpr size_t context_bytes = 600;
  AnsweredSample shown{.title = fmt::format("Sample {}{}", index, task.empty() ? "" : ", " + task),
                       .question = std::string(trim(question + answer_prefix)),
                       .reference = fmt::to_string(fmt::join(answers, matching.any ? " or " : "; "))};
  if (problem) {
    shown.question = *context;
    shown.reference = judge(*problem, "").value_or(Verdict()).reference;
  } else if (trim(question).empty()) {  // It ends the context.
    shown.question = abridged(*context, context_bytes) + answer_prefix;
  }
  return shown;
}

std::vector<Sample> samples_of(std::vector<Record> records, const std::filesystem::path& file, bool resumes) {
  std::vector<AnsweredRecord> answered;
  // The tasks that the rows themselves name are in the digest by which stored results resume.
  std::vector<std::string> tasks;
  for (Record& record : records) {
    answered.push_back({&record, answers_of(record)});
    tasks.push_back(task_of(record));
    adopt_path_task(record, file);
  }
  if (!resumes) refuse_doubts(answered);
  settle_answer_form(answered);
  std::vector<Sample> samples;
  for (auto& [record, answers] : answered) {
    const Record own = std::move(*record);  // So that its memory goes as the samples grow
    samples.push_back(read_sample(own, std::move(tasks[samples.size()]), std::move(answers)));
  }
  return samples;
}

}  // namespace kvpress::detail
