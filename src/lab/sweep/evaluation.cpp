#include "sweep/evaluation.hpp"

#include <ATen/Parallel.h>

#include <kvpress/core/version.hpp>

#include "core/fail.hpp"
#include "core/files.hpp"
#include "ops/type_names.hpp"
#include "store/digests.hpp"
#include "store/inputs.hpp"
#include "sweep/sweep_folder.hpp"

namespace kvpress::detail {
namespace {

/// A press, bound to the model, in one cache type.
struct Trial {
  AnyPress press;
  std::optional<CacheType> type;

  Variant variant() const { return {press.spec(), cache_type_name(type)}; }
};

/// `presses` are those of the sweep, bound to `model`.
std::vector<OrderedJson> describe_presses(const Evaluation& evaluation, std::span<const AnyPress> presses,
                                          const ModelInfo& model) {
  PressFiles files(evaluation.setup.plugins);
  std::vector<OrderedJson> settings;
  for (const AnyPress& press : presses) settings.push_back(files.settings_of(press, model));
  std::vector<OrderedJson> described;
  for (const std::optional<CacheType> type : evaluation.cache_types) {
    for (size_t i = 0; i < presses.size(); ++i) {
      described.emplace_back(evaluation.sweep[i].json())
          .update({{"cache_dtype", cache_type_name(type)}, {"settings", settings[i]}});
    }
  }
  return described;
}

OrderedJson shared_settings(const Evaluation& evaluation, const Pipeline& pipeline, const SampleData& data,
                            size_t samples) {
  OrderedJson settings{{"model", evaluation.setup.model}, {"dtype", name_of(pipeline.model().info()->dtype)}};
  if (!evaluation.setup.weights.empty()) settings["weights"] = evaluation.setup.weights;
  settings.update(cache_settings(evaluation.cache));
  settings["cache_dtype"] = cache_type_name(evaluation.cache_types.front());
  settings["query_aware"] = evaluation.query_aware;
  settings["keep_prompt"] = evaluation.keep_prompt;
  settings.update(data.settings(samples));
  settings["seed"] = evaluation.cache.session.seed;
  settings.update(prompt_settings(pipeline.prompt_options()));
  settings["digests"] = model_digests(
      pipeline, data.is_text() ? std::nullopt : std::optional(ChatOptions{.enable_thinking = data.has_problems()}));
  if (evaluation.keep_prompt) settings["digests"]["protection"] = "span";
  return settings;
}

OrderedJson machine_settings(const Model& model) {
  return {{"device", model.info()->layers[0].device.str()},
          {"threads", at::get_num_threads()},
          {"kvpress", KVPRESS_VERSION}};
}

void check_outputs(const Evaluation& evaluation, const Pipeline& pipeline) {
  Inputs inputs;
  inputs.add(evaluation.source.data).add(evaluation.source.haystack).add(pipeline);
  for (const char* const name :
       {"samples.jsonl", "settings.json", "results.jsonl", "report.html", "quality.svg", "divergence.svg"})
    inputs.check_output(evaluation.folder / name);
}

void check_samples(const Evaluator& evaluator, std::span<const Sample> samples, const SampleData& data) {
  try {
    for (const std::vector<int64_t>& group : evaluator.group_by_context(samples)) evaluator.check(samples, group);
  } catch (const InputError& error) {
    if (!data.has_articles()) throw;
    fail("{}; --context-tokens cuts long articles between their paragraphs", error.what());
  }
}

void warn_of_idle_presses(const Evaluation& evaluation, const SampleData& data, const Notify& warn) {
  for (const SweepPoint& point : evaluation.sweep) {
    if (!point.press || point.press->schedule().decoding || !data.has_problems()) continue;
    warn(fmt::format("{0} compresses only the problem; decoding({0}) acts on the reasoning", point.typed));
  }
}

/// `members` are the indices of samples that have the same context. `advance` is told of each trial's outcome.
void measure_context(Evaluator& evaluator, std::span<const Sample> samples, std::span<const int64_t> members,
                     std::span<const Trial> trials, SweepFolder& folder, const Notify& warn,
                     const std::function<void()>& advance) {
  const auto store = [&](const Variant& variant, size_t question, const Outcome& outcome) {
    folder.add(variant, members[question], outcome);
    std::ranges::for_each(outcome.warnings, warn);
  };
  std::vector<const Sample*> questions;
  for (const int64_t member : members) questions.push_back(&samples[member]);
  evaluator.begin(std::move(questions), std::bind_front(store, Variant::uncompressed()));
  for (const Trial& trial : trials) {
    const Variant variant = trial.variant();
    std::vector<size_t> missing;
    for (size_t question = 0; question < members.size(); ++question) {
      if (folder.has(variant, members[question])) {
        advance();
      } else {
        missing.push_back(question);
      }
    }
    if (missing.empty()) continue;
    evaluator.evaluate(trial.press, trial.type, missing, [&](size_t question, const Outcome& outcome) {
      store(variant, question, outcome);
      advance();
    });
  }
}

bool is_finished(const SweepFolder& folder, std::span<const Trial> trials, int64_t sample) {
  const auto has = [&](const Trial& trial) { return folder.has(trial.variant(), sample); };
  return folder.has(Variant::uncompressed(), sample) && std::ranges::all_of(trials, has);
}

void measure_missing(Evaluator& evaluator, std::span<const Sample> samples, std::span<const Trial> trials,
                     const reasoning::Rank& rank, SweepFolder& folder, const Driver& driver) {
  std::vector<std::vector<int64_t>> all = evaluator.group_by_context(samples);
  std::vector<std::vector<int64_t>> groups;
  for (int64_t i = rank.rank; i < std::ssize(all); i += rank.world_size) groups.push_back(std::move(all[i]));
  int64_t total = 0;
  for (std::vector<int64_t>& group : groups) {
    std::erase_if(group, [&](int64_t sample) { return is_finished(folder, trials, sample); });
    total += std::ssize(group) * std::ssize(trials);
  }
  const CountedProgress progress = driver.begin_work("eval");
  int64_t done = 0;
  for (const std::vector<int64_t>& group : groups) {
    if (group.empty()) continue;
    measure_context(evaluator, samples, group, trials, folder, driver.warn, [&] { progress(++done, total); });
  }
}

EvaluationResult write_report(const SweepFolder& folder, const std::filesystem::path& path,
                              const OrderedJson& machine) {
  OrderedJson settings = folder.settings();
  settings.erase("cache_dtype");  // Each result has its own.
  settings.update(machine);
  Report report(folder.results(), folder.uncompressed_result(), settings);
  write_atomically(path / "results.jsonl", report.lines());
  write_atomically(path / "report.html", report.html(folder.answers()));
  write_atomically(path / "quality.svg", report.quality_svg());
  write_atomically(path / "divergence.svg", report.divergence_svg());
  return {std::move(report), path / "report.html", folder.warnings()};
}

}  // namespace

std::optional<EvaluationResult> run_evaluation(const Evaluation& evaluation, const Registry& registry,
                                               const Driver& driver) {
  const reasoning::Rank& rank = evaluation.rank;
  if (rank.rank >= rank.world_size) fail("rank {} is outside a world of size {}", rank.rank, rank.world_size);
  RunSetup setup = evaluation.setup;
  SampleSource source = evaluation.source;
  take_stored_choices(evaluation.folder, setup, source, driver.note);
  const SampleData data(std::move(source));
  const Pipeline pipeline = driver.load_pipeline().with_control_tokens_as_text(setup.prompts.control_tokens_as_text);
  const std::vector<Sample> samples = data.samples(pipeline, evaluation.cache.session.seed, driver.note);
  std::vector<AnyPress> presses;
  presses.reserve(evaluation.sweep.size());
  for (const SweepPoint& point : evaluation.sweep) presses.push_back(driver.bind(point.press, pipeline.model()));
  warn_of_idle_presses(evaluation, data, driver.warn);
  std::vector<Trial> trials;
  for (const std::optional<CacheType> type : evaluation.cache_types) {
    for (const AnyPress& press : presses) trials.push_back({press, type});
  }

  CompressOptions cache = evaluation.cache;
  cache.enable_thinking = data.has_problems();
  Evaluator evaluator(pipeline, presses,
                      {.cache = cache,
                       .query_aware = evaluation.query_aware,
                       .keep_prompt = evaluation.keep_prompt,
                       .uses_template = !data.is_text(),
                       .batch_size = evaluation.batch_size});
  check_samples(evaluator, samples, data);
  check_outputs(evaluation, pipeline);

  const OrderedJson machine = machine_settings(pipeline.model());
  std::vector<OrderedJson> asked = describe_presses(evaluation, presses, *pipeline.model().info());
  for (OrderedJson& press : asked) press["settings"].update(machine);
  SweepFolder folder(evaluation.folder,
                     {.settings = shared_settings(evaluation, pipeline, data, samples.size()),
                      .presses = std::move(asked),
                      .samples = samples,
                      .text = data.text(),
                      .rank = rank},
                     evaluator, registry);
  setup.note_resumed(evaluation.folder, driver.note);
  measure_missing(evaluator, samples, trials, rank, folder, driver);
  folder.join_other_ranks();
  int64_t missing = 0;
  for (int64_t sample = 0; sample < std::ssize(samples); ++sample)
    missing += is_finished(folder, trials, sample) ? 0 : 1;
  if (missing > 0) {
    driver.note(fmt::format("rank {} is done; the last to finish the other {} of {} samples writes the results",
                            rank.rank, missing, samples.size()));
    return std::nullopt;
  }
  return write_report(folder, evaluation.folder, machine);
}

}  // namespace kvpress::detail
