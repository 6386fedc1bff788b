#include "sweep/evaluation.hpp"

#include <ATen/Parallel.h>

#include <kvpress/core/version.hpp>

#include "core/fail.hpp"
#include "press/traits.hpp"
#include "store/digests.hpp"
#include "store/inputs.hpp"
#include "sweep/sweep_folder.hpp"

namespace kvpress::detail {
namespace {

/// A variant, ready to run.
struct Trial {
  AnyPress press;
  std::optional<CacheType> type;
  Variant variant;
};

OrderedJson machine_settings(const Model& model) {
  return {{"device", model.info()->layers[0].device.str()},
          {"threads", at::get_num_threads()},
          {"kvpress", KVPRESS_VERSION}};
}

/// `presses` are those of the sweep, bound to `model`.
std::vector<Trial> trials_of(const Evaluation& evaluation, std::span<const AnyPress> presses, const Model& model) {
  PressFiles files(evaluation.setup.plugins);
  std::vector<OrderedJson> settings;
  for (const AnyPress& press : presses)
    settings.emplace_back(files.settings_of(press, *model.info())).update(machine_settings(model));
  std::vector<Trial> trials;
  for (const std::optional<CacheType> type : evaluation.cache_types) {
    if (std::ranges::count(trials, type, &Trial::type) > 0) continue;
    for (size_t i = 0; i < presses.size(); ++i) {
      const SweepPoint& point = evaluation.sweep[i];
      trials.push_back({presses[i],
                        type,
                        {.press = point.typed,
                         .spec = presses[i].spec(),
                         .compression_ratio = point.budget ? point.budget->as_ratio() : std::nullopt,
                         .budget = point.budget ? point.budget->as_count() : std::nullopt,
                         .cache_dtype = cache_type_name(type),
                         .revision = presses[i] ? revision_of(*presses[i]) : 0,
                         .settings = settings[i]}});
    }
  }
  return trials;
}

Manifest manifest_of(const Evaluation& evaluation, const Pipeline& pipeline, const SampleData& data,
                     std::span<const Sample> samples, std::span<const Trial> trials) {
  const EvaluationOptions& options = evaluation.options;
  Manifest manifest{evaluation.setup.settings(options.cache)};
  manifest.settings.update({{"dtype", name_of(pipeline.model().info()->dtype)},
                            {"cache_dtype", trials.front().variant.cache_dtype},
                            {"query_aware", options.query_aware},
                            {"keep_prompt", options.keep_prompt},
                            {"seed", options.cache.session.seed}});
  manifest.settings.update(data.settings(samples.size()));
  manifest.settings["digests"] = model_digests(
      pipeline, data.is_text() ? std::nullopt : std::optional(ChatOptions{.enable_thinking = data.has_problems()}));
  if (options.keep_prompt) manifest.settings["digests"]["protection"] = "span";
  manifest.settings["samples_digest"] = samples_digest(samples, data.text());
  for (const Trial& trial : trials) manifest.variants.push_back(trial.variant);
  return manifest;
}

void check_before_work(const Evaluation& evaluation, const Pipeline& pipeline, const Evaluator& evaluator,
                       const SampleData& data) {
  try {
    for (const std::vector<int64_t>& group : evaluator.groups()) evaluator.check(group);
  } catch (const InputError& error) {
    if (!data.has_articles()) throw;
    fail("{}; --context-tokens cuts long articles between their paragraphs", error.what());
  }
  Inputs inputs;
  inputs.add(evaluation.source.data).add(evaluation.source.haystack).add(pipeline);
  for (const char* const name :
       {"samples.jsonl", "settings.json", "results.jsonl", "report.html", "quality.svg", "divergence.svg"})
    inputs.check_output(evaluation.folder / name);
}

bool is_finished(const SweepFolder& folder, std::span<const Trial> trials, int64_t sample) {
  const auto has = [&](const Trial& trial) { return folder.has(trial.variant, sample); };
  return folder.has(Variant(), sample) && std::ranges::all_of(trials, has);
}

/// `group` has the indices of samples with the same context. `advance` is told of each trial's outcome.
void measure_context(Evaluator& evaluator, std::span<const int64_t> group, std::span<const Trial> trials,
                     SweepFolder& folder, const std::function<void()>& advance) {
  evaluator.begin(group,
                  [&](size_t question, const Outcome& outcome) { folder.add(Variant(), group[question], outcome); });
  for (const Trial& trial : trials) {
    std::vector<size_t> missing;
    for (size_t question = 0; question < group.size(); ++question) {
      if (folder.has(trial.variant, group[question])) {
        advance();
      } else {
        missing.push_back(question);
      }
    }
    if (missing.empty()) continue;
    evaluator.evaluate(trial.press, trial.type, missing, [&](size_t question, const Outcome& outcome) {
      folder.add(trial.variant, group[question], outcome);
      advance();
    });
  }
}

void measure_missing(Evaluator& evaluator, std::span<const Trial> trials, const Rank& rank, SweepFolder& folder,
                     const CountedProgress& progress) {
  std::vector<std::vector<int64_t>> all = evaluator.groups();
  std::vector<std::vector<int64_t>> groups;
  int64_t total = 0;
  for (int64_t i = rank.rank; i < std::ssize(all); i += rank.world_size) {
    std::erase_if(all[i], [&](int64_t sample) { return is_finished(folder, trials, sample); });
    total += std::ssize(all[i]) * std::ssize(trials);
    if (!all[i].empty()) groups.push_back(std::move(all[i]));
  }
  int64_t done = 0;
  for (const std::vector<int64_t>& group : groups)
    measure_context(evaluator, group, trials, folder, [&] { progress(++done, total); });
}

/// Empty if no reply was cut off, or none that had to reason.
std::string cut_off_warning(std::span<const VariantResult> results, bool are_problems) {
  int64_t thinking = 0;
  int64_t at_limit = 0;
  for (const Result& result : results) {
    thinking += result.count(&Outcome::cut_off_thinking);
    at_limit += result.hit_token_limit();
  }
  if (thinking == 0 && (at_limit == 0 || !are_problems)) return "";
  return fmt::format("{} of {} replies {} --max-new-tokens", thinking > 0 ? thinking : at_limit,
                     results.size() * results[0].outcomes.size(),
                     thinking > 0 ? "ended while the model was still thinking, and score 0; it may need more"
                                  : "hit the token limit, and are wrong unless they had marked an answer; see");
}

}  // namespace

std::optional<Report> run_evaluation(Evaluation evaluation, const Registry& registry, const Driver& driver) {
  RunSetup& setup = evaluation.setup;
  take_stored_choices(evaluation.folder, setup, evaluation.source, driver.note);
  const SampleData data(evaluation.source);
  const Pipeline pipeline = driver.load_pipeline().with_control_tokens_as_text(setup.prompts.control_tokens_as_text);
  std::vector<Sample> samples = data.samples(pipeline, evaluation.options.cache.session.seed, driver.note);
  std::vector<AnyPress> presses;
  for (const SweepPoint& point : evaluation.sweep) {
    presses.push_back(driver.bind(point.press, pipeline.model()));
    if (data.has_problems() && point.press && !point.press->schedule().decoding)
      driver.warn(fmt::format("{0} compresses only the problem; decoding({0}) acts on the reasoning", point.typed));
  }
  Evaluator evaluator(pipeline, samples, presses, evaluation.options, driver.warn);
  check_before_work(evaluation, pipeline, evaluator, data);

  const std::vector<Trial> trials = trials_of(evaluation, presses, pipeline.model());
  const Manifest asked = manifest_of(evaluation, pipeline, data, samples, trials);
  SweepFolder folder(evaluation.folder, samples, data.text());
  folder.open(asked, setup.rank, registry);
  folder.begin();
  setup.note_resumed(evaluation.folder, driver.note);
  measure_missing(evaluator, trials, setup.rank, folder, driver.begin_work("eval"));

  if (setup.rank.world_size > 1) folder.open(asked, setup.rank, registry);  // For what the others have stored
  int64_t missing = 0;
  for (int64_t sample = 0; sample < std::ssize(samples); ++sample)
    missing += is_finished(folder, trials, sample) ? 0 : 1;
  if (missing > 0) {
    driver.note(fmt::format("rank {} is done; the last to finish the other {} of {} samples writes the results",
                            setup.rank.rank, missing, samples.size()));
    return std::nullopt;
  }

  std::vector<VariantResult> results = folder.results();
  for (VariantResult& result : results)
    result.uncompressed_bytes =
        result.mean(&Outcome::context_tokens) * static_cast<double>(pipeline.model().info()->token_bytes());
  mark_best(std::span(results).subspan(1));
  Report report =
      write_report(evaluation.folder, results, folder.manifest().settings, machine_settings(pipeline.model()));
  report.warnings = folder.warnings();
  if (std::string warning = cut_off_warning(results, data.has_problems()); !warning.empty())
    report.warnings.push_back(std::move(warning));
  return report;
}

}  // namespace kvpress::detail
