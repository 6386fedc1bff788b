#include "sweep/samples.hpp"

#include <fmt/ranges.h>

#include "core/fail.hpp"
#include "data/doubts.hpp"
#include "data/layouts.hpp"
#include "grading/graders.hpp"
#include "reasoning/problems.hpp"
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

/// What follows the thinking, or all of a reply that was cut off in it.
std::string answer_in(std::string_view reply, PromptThinking thinking) {
  const SplitReply parts = split_reply(reply, thinking);
  return std::string(trim(parts.thinking == SplitReply::Thinking::cut_off ? reply : parts.answer));
}

Verdict verdict_on(const Sample& sample, std::string_view answer, std::optional<bool> hit_token_limit) {
  if (!sample.problem) {
    const std::optional<double> score = sample.matching.score(sample.answers, answer);
    return {.grade = score.value_or(0), .is_undecided = !score};
  }
  reasoning::Row row = *sample.problem;
  row.meta.hit_token_limit = hit_token_limit;
  return judge(row, answer).value_or(Verdict());
}

/// Answers that are all required count as one, in their order.
Overlap overlap_of(const Sample& sample, std::string_view answer) {
  const std::vector together{fmt::to_string(fmt::join(sample.answers, " "))};
  return overlap_with(sample.matching.any ? sample.answers : together, sample.matching.graded_part(answer));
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

void Sample::grade(Outcome& outcome, std::string_view uncompressed) const {
  if (is_text()) return;
  const SplitReply parts = split_reply(outcome.text, thinking);
  outcome.cut_off_thinking = parts.thinking == SplitReply::Thinking::cut_off;
  const Verdict verdict =
      outcome.cut_off_thinking ? Verdict() : verdict_on(*this, parts.answer, outcome.hit_token_limit);
  const bool has_words = !outcome.cut_off_thinking && !problem && matching.by != Matching::By::choice;
  const Overlap overlap = has_words ? overlap_of(*this, parts.answer) : Overlap{verdict.grade, verdict.grade};
  outcome.score = verdict.grade;
  outcome.extracted = verdict.extracted;
  outcome.is_undecided = verdict.is_undecided;
  outcome.exact_match = overlap.exact_match;
  outcome.f1 = overlap.f1;
  outcome.same_answer = answer_in(outcome.text, thinking) == answer_in(uncompressed, thinking) ? 1 : 0;
}

Item Sample::item(int64_t index) const {
  constexpr size_t context_bytes = 600;
  // Questions about one context are one cluster, also where each is compressed with it. Each window of a text is one.
  Item item{.index = index,
            .title = fmt::format("Sample {}{}", index, task.empty() ? "" : ", " + task),
            .question = std::string(trim(question + answer_prefix)),
            .reference = fmt::to_string(fmt::join(answers, matching.any ? " or " : "; ")),
            .cluster = is_text() ? static_cast<size_t>(index)
                       : cluster ? *cluster
                                 : std::hash<std::string>()(*context),
            .chance = matching.choices.empty() ? 0 : 1 / static_cast<double>(matching.choices.size()),
            .is_text = is_text()};
  if (problem) {
    item.question = *context;
    item.reference = judge(*problem, "").value_or(Verdict()).reference;
  } else if (trim(question).empty()) {  // It ends the context.
    item.question = abridged(*context, context_bytes) + answer_prefix;
  }
  return item;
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
