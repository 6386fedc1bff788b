#include "eval/sample_source.hpp"

#include "core/fail.hpp"
#include "eval/tasks.hpp"

namespace kvpress::detail {

SampleData::SampleData(SampleSource source) : source_(std::move(source)) {
  std::vector<std::string>& tasks = source_.tasks;
  const std::string& data = source_.data;
  for (std::string& task : tasks) task = task_name(task);
  is_text_ = std::ranges::count(tasks, "perplexity") > 0 ||
             (tasks.empty() && (data.ends_with(".txt") || data.ends_with(".md")));
  if (is_text_ && (data.empty() || tasks.size() > 1)) fail("perplexity needs a text as --data, and no other task");
  if (!is_text_ && data.empty() == tasks.empty()) fail("give either --data or --task");
  if (!is_generated() && (source_.distractors || !source_.haystack.empty()))
    fail("--distractors and --haystack shape the samples that --task generates, so they do not go with --data");
  if (distractors() > TaskOptions::most_distractors)
    fail("there may be {} distractors, but got {}", TaskOptions::most_distractors, distractors());

  if (is_text_) {
    text_ = source_.read_text(data, source_.encoding);
  } else if (!is_generated()) {
    read_file();
  } else if (!source_.haystack.empty()) {
    haystack_ = split_sentences(source_.read_text(source_.haystack, source_.encoding));
    if (haystack_.empty()) fail("the haystack {} has no text", source_.haystack);
  }
}

void SampleData::read_file() {
  std::vector<Record> records = read_records(source_.data, source_.encoding);
  has_plain_squad_rows_ = source_.plain_rows && are_squad_rows(records);
  auto articles = has_plain_squad_rows_ ? std::nullopt : squad_articles(records, source_.data);
  if (articles) {
    articles_.emplace(std::move(*articles), source_.data);
  } else {
    rows_ = samples_of(std::move(records), source_.data);
  }
}

std::vector<Sample> SampleData::take_samples(const Pipeline& pipeline, uint64_t seed, const Notify& note) {
  const int64_t count = source_.count.value_or(20);
  if (is_text_) return text_samples(pipeline, text_, context_tokens(), source_.max_new_tokens.value_or(128), count);
  std::vector<Sample> samples = std::move(rows_);
  if (source_.count && count < std::ssize(samples)) samples.resize(count);
  if (articles_) {
    samples = articles_->choose(pipeline, source_.context_tokens, source_.count);
    if (source_.plain_rows) note(source_.data + " is read as articles: --plain-rows is for a file of nothing but rows");
    if (articles_->unanswerable() > 0)
      note(fmt::format("{}: questions without an answer are left out: {}", source_.data, articles_->unanswerable()));
  }
  const TaskOptions options{.context_tokens = context_tokens(),
                            .count = count,
                            .seed = seed,
                            .distractors = distractors(),
                            .haystack = haystack_};
  for (const std::string& task : source_.tasks)
    std::ranges::move(generate_samples(pipeline, task, options), std::back_inserter(samples));
  for (Sample& sample : samples) sample.max_new_tokens = source_.max_new_tokens.value_or(sample.max_new_tokens);
  return samples;
}

OrderedJson SampleData::settings(size_t samples) const {
  const bool has_length = is_text_ || is_generated() || (articles_ && source_.context_tokens);
  return {{"tasks", source_.tasks},
          {"data", source_.data},
          {"encoding", source_.encoding},
          {"context_tokens", has_length ? Json(context_tokens()) : Json()},
          {"samples", samples / std::max<size_t>(source_.tasks.size(), 1)},
          {"max_new_tokens", source_.max_new_tokens ? Json(*source_.max_new_tokens) : Json()},
          {"distractors", is_generated() ? Json(distractors()) : Json()},
          {"haystack", source_.haystack},
          {"plain_rows", has_plain_squad_rows_}};
}

}  // namespace kvpress::detail
