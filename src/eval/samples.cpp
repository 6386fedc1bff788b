#include "eval/samples.hpp"

#include "core/fail.hpp"
#include "data/decimal_marks.hpp"
#include "data/layouts.hpp"

namespace kvpress::detail {
namespace {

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

/// A table holds it as text, and pandas writes 41 as 41.0.
int64_t token_limit(const Field& limit, const std::string& place) {
  if (!limit.is_text()) return limit.integer(1);
  const Json number = Json::parse(limit.text(), nullptr, /*allow_exceptions=*/false);
  return Field(number, place + ", max_new_tokens").integer(1);
}

Sample read_sample(Record record, std::vector<std::string> answers, const std::filesystem::path& file) {
  auto [context, question] = passage_of(record);
  Sample sample{.place = record.place,
                .task = task_of(record),
                .context = std::move(context),
                .question = std::move(question),
                .answer_prefix = record.text_or_empty({"answer_prefix"}),
                .answers = std::move(answers)};
  if (const Field limit = record.find({"max_new_tokens"})) sample.max_new_tokens = token_limit(limit, record.place);
  // Only now, since `task` is in the digest by which stored results resume.
  adopt_path_task(record, file);
  sample.matching = matching_of(record, sample.answers);
  sample.warning = missing_task_warning(record);
  return sample;
}

}  // namespace

double Sample::score(std::string_view reply) const { return matching.score(answers, reply); }

std::vector<Sample> read_samples(const std::filesystem::path& file, const std::string& encoding) {
  std::vector<Record> records = read_records(file, encoding);
  std::vector<AnsweredRecord> answered;
  CommaDoubt commas;
  for (Record& record : records) {
    answered.push_back({&record, answers_of(record)});
    for (const std::string& answer : answered.back().references) commas.add(answer, record.place);
  }
  settle_answer_form(answered);
  std::vector<Sample> samples;
  for (auto& [record, answers] : answered) {
    Sample& sample = samples.emplace_back(read_sample(std::move(*record), std::move(answers), file));
    if (sample.warning.empty()) sample.warning = commas.warning();
  }
  return samples;
}

}  // namespace kvpress::detail
