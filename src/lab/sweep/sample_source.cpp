#include "sweep/sample_source.hpp"

#include <set>
#include <utility>

#include "core/fail.hpp"
#include "core/hash.hpp"
#include "reasoning/problems.hpp"
#include "sweep/tasks.hpp"

namespace kvpress::detail {
namespace {

constexpr int64_t default_count = 20;

/// `earlier`, and then as many others of `more` as make its number. In all but SQuAD's articles, that is all of `more`.
std::vector<Sample> grown(std::vector<Sample> earlier, std::vector<Sample> more) {
  const auto identity = [](const Sample& sample) {
    return digest(digest(0, *sample.context), dump({sample.place, sample.task, sample.question}));
  };
  std::multiset<uint64_t> taken;
  std::ranges::transform(earlier, std::inserter(taken, taken.end()), identity);
  for (Sample& sample : more) {
    const bool is_new = taken.extract(identity(sample)).empty();
    if (is_new && earlier.size() < more.size()) earlier.push_back(std::move(sample));
  }
  return earlier;
}

}  // namespace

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
  if (!source_.mode.empty() && (is_text_ || is_generated())) fail("--mode is for a file of problems as --data");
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
  const bool is_mode_given = !source_.mode.empty() && source_.mode != "auto";
  if (is_mode_given || are_problems(records)) {
    rows_ = problem_samples(problems_of(std::move(records), source_.data, source_.mode, source_.resumes));
    return;
  }
  has_plain_squad_rows_ = source_.plain_rows && are_squad_rows(records);
  auto articles = has_plain_squad_rows_ ? std::nullopt : squad_articles(records, source_.data);
  if (articles) {
    articles_.emplace(std::move(*articles), source_.data);
  } else {
    rows_ = samples_of(std::move(records), source_.data, source_.resumes);
  }
}

std::vector<Sample> SampleData::samples(const Pipeline& pipeline, uint64_t seed, const Notify& note) const {
  if (articles_ && source_.plain_rows)
    note(source_.data + " is read as articles: --plain-rows is for a file of nothing but rows");
  if (articles_ && articles_->unanswerable() > 0)
    note(fmt::format("{}: questions without an answer are left out: {}", source_.data, articles_->unanswerable()));
  if (has_problems() && source_.mode.empty())
    note(fmt::format("{} has no contexts, so its rows are solved as {} problems", source_.data, rows_.front().task));

  if (is_generated()) return generate(pipeline, seed);
  std::vector<Sample> wanted = draw(pipeline, source_.count);
  std::vector<Sample> earlier;
  for (const int64_t count : smaller_counts(wanted.size())) earlier = grown(std::move(earlier), draw(pipeline, count));
  return earlier.empty() ? std::move(wanted) : grown(std::move(earlier), std::move(wanted));
}

std::vector<int64_t> SampleData::smaller_counts(size_t samples) const {
  std::vector<int64_t> counts = source_.earlier_counts;
  const int64_t tasks = std::max<int64_t>(std::ssize(source_.tasks), 1);
  std::erase_if(counts, [&](int64_t count) { return count * tasks >= static_cast<int64_t>(samples); });
  return counts;
}

std::vector<Sample> SampleData::with_token_limit(std::vector<Sample> samples) const {
  for (Sample& sample : samples) sample.max_new_tokens = source_.max_new_tokens.value_or(sample.max_new_tokens);
  return samples;
}

std::vector<Sample> SampleData::draw(const Pipeline& pipeline, std::optional<int64_t> wanted) const {
  if (is_text_) {
    return text_samples(pipeline, text_, context_tokens(), source_.max_new_tokens.value_or(128),
                        wanted.value_or(default_count));
  }
  if (articles_) return with_token_limit(articles_->choose(pipeline, source_.context_tokens, wanted));
  return with_token_limit({rows_.begin(), rows_.begin() + std::min(std::ssize(rows_), wanted.value_or(INT64_MAX))});
}

std::vector<Sample> SampleData::generate(const Pipeline& pipeline, uint64_t seed) const {
  const int64_t wanted = source_.count.value_or(default_count);
  std::vector<int64_t> counts = smaller_counts(wanted * source_.tasks.size());
  counts.push_back(wanted);
  TaskOptions options{
      .context_tokens = context_tokens(), .seed = seed, .distractors = distractors(), .haystack = haystack_};
  std::vector<Sample> samples;
  for (const int64_t count : counts) {
    options.first = std::exchange(options.count, count);
    for (const std::string& task : source_.tasks)
      std::ranges::move(generate_samples(pipeline, task, options), std::back_inserter(samples));
  }
  return with_token_limit(std::move(samples));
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
          {"plain_rows", has_plain_squad_rows_},
          {"mode", source_.mode},
          {"grown_from", smaller_counts(samples)}};
}

}  // namespace kvpress::detail
