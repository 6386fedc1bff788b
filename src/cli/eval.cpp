#include <ATen/Parallel.h>

#include "cli/flags.hpp"
#include "cli/outputs.hpp"
#include "cli/pages/report.hpp"
#include "cli/terminal.hpp"
#include "core/fail.hpp"
#include "core/files.hpp"
#include "eval/sweep_folder.hpp"
#include "ops/type_names.hpp"
#include "runs/digests.hpp"

namespace kvpress::cli {
namespace {

using detail::Json;
using detail::Sample;
using detail::SweepFolder;

class Eval {
 public:
  void add_flags(CLI::App& app) {
    model_.add_to(app);
    model_.add_prompt_flags_to(app);
    app.add_option("--data", data_, "Rows with context, question and answer; or, for perplexity, a text");
    add_encoding_flag(app, encoding_);
    app.add_option("--task,--tasks", tasks_,
                   "needle, multi_key, multi_value, variable_tracking, frequent_words; or perplexity")
        ->delimiter(',');
    app.add_option("--context-tokens", context_tokens_, "Of each generated sample or window of text")
        ->transform(at_least(1))
        ->capture_default_str();
    app.add_option("--samples", samples_, "For each task (20 by default), or the most to take from --data")
        ->transform(at_least(1));
    app.add_option("--max-new-tokens", max_new_tokens_,
                   "In place of each sample's own; for perplexity, tokens to predict (128)")
        ->transform(at_least(1));
    app.add_option("--seed", seed_, "For the tasks and for random presses")->capture_default_str();
    sweep_.add_to(app);
    cache_.add_to(app);
    app.add_flag("--query-aware", options_.query_aware, "Compress the question with the context");
    app.add_option("--out", out_, "The folder for results.jsonl and report.html; a stopped sweep resumes there")
        ->required();
  }

  void run() {
    const std::vector<SweepFlags::Setting> sweep = sweep_.make();
    std::vector<OrderedJson> asked = describe(sweep);
    read_data();
    const Pipeline pipeline = model_.load_pipeline();
    const std::vector<Sample> samples = make_samples(pipeline);
    std::vector<AnyPress> presses;
    presses.reserve(sweep.size());
    for (const SweepFlags::Setting& setting : sweep) presses.push_back(bind_press(setting.press, pipeline.model()));
    options_.cache = cache_.options();
    options_.cache.session.seed = seed_;
    options_.uses_template = !is_text_;
    detail::Evaluator evaluator(pipeline, presses, options_);
    for (const Sample& sample : samples) {
      evaluator.check(sample);
      if (!sample.warning.empty()) warn(sample.warning);
    }
    Inputs inputs;
    inputs.add(data_).add(pipeline);
    for (const char* const name : {"samples.jsonl", "settings.json", "results.jsonl", "report.html", "quality.svg"})
      inputs.check_output(out_ / name);

    const OrderedJson machine{{"device", pipeline.model().info()->layers[0].device.str()},
                              {"threads", at::get_num_threads()},
                              {"kvpress", KVPRESS_VERSION}};
    for (OrderedJson& press : asked) press["settings"].update(machine);
    SweepFolder folder(out_, describe(pipeline, samples), std::move(asked), samples, text_, evaluator,
                       sweep_.plugins.registry());
    measure(evaluator, samples, presses, folder);

    OrderedJson settings = folder.settings();
    settings.update(machine);
    const Report report(folder.results(), folder.uncompressed_result(), settings);
    detail::write_atomically(out_ / "results.jsonl", report.lines());
    detail::write_atomically(out_ / "report.html", report.html());
    detail::write_atomically(out_ / "quality.svg", report.quality_svg());
    report.show();
    std::ranges::for_each(folder.warnings(), warn);
    note("wrote " + (out_ / "report.html").string());
  }

 private:
  void read_data() {
    for (std::string& task : tasks_) task = detail::task_name(task);
    is_text_ = std::ranges::count(tasks_, "perplexity") > 0 ||
               (tasks_.empty() && (data_.ends_with(".txt") || data_.ends_with(".md")));
    if (is_text_ && (data_.empty() || tasks_.size() > 1))
      detail::fail("perplexity needs a text as --data, and no other task");
    if (!is_text_ && data_.empty() == tasks_.empty()) detail::fail("give either --data or --task");
    if (is_text_) text_ = read_input(data_, encoding_);
    if (!is_text_ && !data_.empty()) rows_ = detail::read_samples(data_, encoding_);
  }

  std::vector<Sample> make_samples(const Pipeline& pipeline) {
    if (is_text_)
      return detail::text_samples(pipeline, text_, context_tokens_, max_new_tokens_.value_or(128),
                                  samples_.value_or(20));
    std::vector<Sample> samples = std::move(rows_);
    if (samples_ && *samples_ < std::ssize(samples)) samples.resize(*samples_);
    for (const std::string& task : tasks_) {
      std::ranges::move(detail::generate_samples(pipeline, task, context_tokens_, samples_.value_or(20), seed_),
                        std::back_inserter(samples));
    }
    for (Sample& sample : samples) sample.max_new_tokens = max_new_tokens_.value_or(sample.max_new_tokens);
    return samples;
  }

  std::vector<OrderedJson> describe(std::span<const SweepFlags::Setting> sweep) const {
    detail::PressFiles files(sweep_.plugins.files);
    std::vector<OrderedJson> presses;
    for (const SweepFlags::Setting& setting : sweep)
      presses.emplace_back(setting.json())["settings"] = files.settings_of(setting.press);
    return presses;
  }

  /// Each value is one that its flag takes. See run_settings.hpp for how they are compared.
  OrderedJson describe(const Pipeline& pipeline, std::span<const Sample> samples) const {
    const std::optional<ChatOptions> chat = is_text_ ? std::nullopt : std::optional(ChatOptions());
    OrderedJson settings{{"model", model_.name},
                         {"dtype", detail::name_of(pipeline.model().info()->dtype)},
                         {"cache_dtype", cache_.type},
                         {"prefill_chunk", cache_.prefill_chunk},
                         {"query_aware", options_.query_aware},
                         {"tasks", tasks_},
                         {"data", data_},
                         {"encoding", encoding_},
                         {"context_tokens", is_text_ || data_.empty() ? Json(context_tokens_) : Json()},
                         {"samples", samples.size() / std::max<size_t>(tasks_.size(), 1)},
                         {"max_new_tokens", max_new_tokens_ ? Json(*max_new_tokens_) : Json()},
                         {"seed", seed_}};
    settings.update(model_.prompt_settings());
    settings["digests"] = detail::model_digests(pipeline, chat);
    return settings;
  }

  static void measure(detail::Evaluator& evaluator, std::span<const Sample> samples, std::span<const AnyPress> presses,
                      SweepFolder& folder) {
    std::vector<int64_t> waiting;
    for (int64_t i = 0; i < std::ssize(samples); ++i) {
      const auto lacks = [&](const AnyPress& press) { return !folder.has(press.spec(), i); };
      if (!folder.has(detail::uncompressed_spec, i) || std::ranges::any_of(presses, lacks)) waiting.push_back(i);
    }
    ProgressBar bar("eval");
    int64_t done = 0;
    for (const int64_t i : waiting) {
      const auto add = [&](const std::string& spec, const detail::Outcome& outcome) {
        folder.add(spec, i, outcome);
        std::ranges::for_each(outcome.warnings, warn);
      };
      add(detail::uncompressed_spec, evaluator.begin(samples[i]));
      for (const AnyPress& press : presses) {
        if (!folder.has(press.spec(), i)) add(press.spec(), evaluator.evaluate(press));
        bar.update(++done, std::ssize(waiting) * std::ssize(presses));
      }
    }
  }

  ModelFlags model_;
  SweepFlags sweep_;
  CacheFlags cache_;
  detail::EvaluationOptions options_;
  std::string data_;
  std::string encoding_;
  std::vector<std::string> tasks_;
  int64_t context_tokens_ = 2048;
  std::optional<int64_t> samples_;
  std::optional<int64_t> max_new_tokens_;
  uint64_t seed_ = 0;
  std::filesystem::path out_;

  bool is_text_ = false;
  std::string text_;
  std::vector<Sample> rows_;
};

}  // namespace

void add_eval(CLI::App& program) {
  add_command<Eval>(program, "eval", "Measure what presses and ratios cost in quality, and save in memory");
}

}  // namespace kvpress::cli
