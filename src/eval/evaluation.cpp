#include "eval/evaluation.hpp"

#include <ATen/Parallel.h>

#include <kvpress/core/version.hpp>

#include "core/fail.hpp"
#include "core/files.hpp"
#include "eval/sweep_folder.hpp"
#include "ops/type_names.hpp"
#include "runs/digests.hpp"
#include "runs/inputs.hpp"

namespace kvpress::detail {
namespace {

/// A source's data, which is read and checked before there is a model to make samples for.
class SampleData {
 public:
  explicit SampleData(SampleSource source) : source_(std::move(source)) {
    std::vector<std::string>& tasks = source_.tasks;
    const std::string& data = source_.data;
    for (std::string& task : tasks) task = task_name(task);
    is_text_ = std::ranges::count(tasks, "perplexity") > 0 ||
               (tasks.empty() && (data.ends_with(".txt") || data.ends_with(".md")));
    if (is_text_ && (data.empty() || tasks.size() > 1)) fail("perplexity needs a text as --data, and no other task");
    if (!is_text_ && data.empty() == tasks.empty()) fail("give either --data or --task");
    if (is_text_) text_ = source_.read_text(data, source_.encoding);
    if (!is_text_ && !data.empty()) from_file_ = read_samples(data, source_.encoding);
  }

  bool is_text() const { return is_text_; }
  const std::string& text() const { return text_; }

  /// Call it once.
  std::vector<Sample> take_samples(const Pipeline& pipeline, uint64_t seed) {
    const int64_t count = source_.count.value_or(20);
    if (is_text_)
      return text_samples(pipeline, text_, source_.context_tokens, source_.max_new_tokens.value_or(128), count);
    std::vector<Sample> samples = std::move(from_file_);
    if (source_.count && count < std::ssize(samples)) samples.resize(count);
    for (const std::string& task : source_.tasks)
      std::ranges::move(generate_samples(pipeline, task, source_.context_tokens, count, seed),
                        std::back_inserter(samples));
    for (Sample& sample : samples) sample.max_new_tokens = source_.max_new_tokens.value_or(sample.max_new_tokens);
    return samples;
  }

  OrderedJson settings(size_t samples) const {
    return {{"tasks", source_.tasks},
            {"data", source_.data},
            {"encoding", source_.encoding},
            {"context_tokens", is_text_ || source_.data.empty() ? Json(source_.context_tokens) : Json()},
            {"samples", samples / std::max<size_t>(source_.tasks.size(), 1)},
            {"max_new_tokens", source_.max_new_tokens ? Json(*source_.max_new_tokens) : Json()}};
  }

 private:
  SampleSource source_;
  bool is_text_ = false;
  std::string text_;
  std::vector<Sample> from_file_;
};

std::vector<OrderedJson> describe_presses(const Evaluation& evaluation) {
  PressFiles files(evaluation.setup.plugins);
  std::vector<OrderedJson> presses;
  for (const SweepPoint& point : evaluation.sweep)
    presses.emplace_back(point.json())["settings"] = files.settings_of(point.press);
  return presses;
}

OrderedJson shared_settings(const Evaluation& evaluation, const Pipeline& pipeline, const SampleData& data,
                            size_t samples) {
  OrderedJson settings{{"model", evaluation.setup.model}, {"dtype", name_of(pipeline.model().info()->dtype)}};
  settings.update(cache_settings(evaluation.cache));
  settings["query_aware"] = evaluation.query_aware;
  settings.update(data.settings(samples));
  settings["seed"] = evaluation.cache.session.seed;
  settings.update(prompt_settings(evaluation.setup.prompts));
  settings["digests"] = model_digests(pipeline, data.is_text() ? std::nullopt : std::optional(ChatOptions()));
  return settings;
}

OrderedJson machine_settings(const Model& model) {
  return {{"device", model.info()->layers[0].device.str()},
          {"threads", at::get_num_threads()},
          {"kvpress", KVPRESS_VERSION}};
}

void check_outputs(const Evaluation& evaluation, const Pipeline& pipeline) {
  Inputs inputs;
  inputs.add(evaluation.source.data).add(pipeline);
  for (const char* const name : {"samples.jsonl", "settings.json", "results.jsonl", "report.html", "quality.svg"})
    inputs.check_output(evaluation.folder / name);
}

/// `members` are the indices of samples that have the same context. `advance` is told of each press's outcome.
void measure_context(Evaluator& evaluator, std::span<const Sample> samples, std::span<const int64_t> members,
                     std::span<const AnyPress> presses, SweepFolder& folder, const Notify& warn,
                     const std::function<void()>& advance) {
  const auto store = [&](const std::string& spec, size_t question, const Outcome& outcome) {
    folder.add(spec, members[question], outcome);
    std::ranges::for_each(outcome.warnings, warn);
  };
  std::vector<const Sample*> questions;
  for (const int64_t member : members) questions.push_back(&samples[member]);
  evaluator.begin(std::move(questions), std::bind_front(store, uncompressed_spec));
  for (const AnyPress& press : presses) {
    std::vector<size_t> missing;
    for (size_t question = 0; question < members.size(); ++question) {
      if (folder.has(press.spec(), members[question])) {
        advance();
      } else {
        missing.push_back(question);
      }
    }
    if (missing.empty()) continue;
    evaluator.evaluate(press, missing, [&](size_t question, const Outcome& outcome) {
      store(press.spec(), question, outcome);
      advance();
    });
  }
}

void measure_missing(Evaluator& evaluator, std::span<const Sample> samples, std::span<const AnyPress> presses,
                     SweepFolder& folder, const Driver& driver) {
  const auto is_finished = [&](int64_t sample) {
    const auto has = [&](const AnyPress& press) { return folder.has(press.spec(), sample); };
    return folder.has(uncompressed_spec, sample) && std::ranges::all_of(presses, has);
  };
  std::vector<std::vector<int64_t>> groups = evaluator.group_by_context(samples);
  int64_t total = 0;
  for (std::vector<int64_t>& group : groups) {
    std::erase_if(group, is_finished);
    total += std::ssize(group) * std::ssize(presses);
  }
  const CountedProgress progress = driver.begin_work("eval");
  int64_t done = 0;
  for (const std::vector<int64_t>& group : groups) {
    if (group.empty()) continue;
    measure_context(evaluator, samples, group, presses, folder, driver.warn, [&] { progress(++done, total); });
  }
}

EvaluationResult write_report(const SweepFolder& folder, const std::filesystem::path& path,
                              const OrderedJson& machine) {
  OrderedJson settings = folder.settings();
  settings.update(machine);
  Report report(folder.results(), folder.uncompressed_result(), settings);
  write_atomically(path / "results.jsonl", report.lines());
  write_atomically(path / "report.html", report.html());
  write_atomically(path / "quality.svg", report.quality_svg());
  return {std::move(report), path / "report.html", folder.warnings()};
}

}  // namespace

EvaluationResult run_evaluation(const Evaluation& evaluation, const Registry& registry, const Driver& driver) {
  std::vector<OrderedJson> asked = describe_presses(evaluation);
  SampleData data(evaluation.source);
  const Pipeline pipeline = driver.load_pipeline();
  const std::vector<Sample> samples = data.take_samples(pipeline, evaluation.cache.session.seed);
  std::vector<AnyPress> presses;
  presses.reserve(evaluation.sweep.size());
  for (const SweepPoint& point : evaluation.sweep) presses.push_back(driver.bind(point.press, pipeline.model()));

  Evaluator evaluator(pipeline, presses,
                      {.cache = evaluation.cache,
                       .query_aware = evaluation.query_aware,
                       .uses_template = !data.is_text(),
                       .batch_size = evaluation.batch_size});
  for (const Sample& sample : samples) {
    evaluator.check(sample);
    if (!sample.warning.empty()) driver.warn(sample.warning);
  }
  check_outputs(evaluation, pipeline);

  const OrderedJson machine = machine_settings(pipeline.model());
  for (OrderedJson& press : asked) press["settings"].update(machine);
  SweepFolder folder(evaluation.folder, shared_settings(evaluation, pipeline, data, samples.size()), std::move(asked),
                     samples, data.text(), evaluator, registry);
  measure_missing(evaluator, samples, presses, folder, driver);
  return write_report(folder, evaluation.folder, machine);
}

}  // namespace kvpress::detail
