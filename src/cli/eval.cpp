#include <ATen/Parallel.h>

#include "cli/flags.hpp"
#include "cli/pages/report.hpp"
#include "cli/terminal.hpp"
#include "core/fail.hpp"
#include "core/files.hpp"
#include "core/hash.hpp"
#include "pipeline/data/journal.hpp"
#include "pipeline/evaluation/evaluator.hpp"
#include "pipeline/reasoning/grading.hpp"

namespace kvpress::cli {
namespace {

using detail::Field;
using detail::Json;
using detail::Sample;

constexpr const char* uncompressed = "uncompressed";

/// One line for each sample and press, so that a sweep resumes, and grows by further presses.
class Outcomes {
 public:
  Outcomes(const std::filesystem::path& folder, const OrderedJson& settings) : journal_(folder / "samples.jsonl") {
    const std::filesystem::path settings_file = folder / "settings.json";
    if (!journal_.lines().empty()) {
      const std::string difference =
          detail::first_difference(detail::read_json(settings_file), Json::parse(detail::dump(settings)));
      if (!difference.empty())
        detail::fail("{} was made under other settings: {}. Choose another folder, or remove it", folder.string(),
                     difference);
    }
    detail::write_atomically(settings_file, detail::dump(settings, 2) + "\n");
    for (const detail::Record& line : journal_.lines()) {
      const Field fields(line.fields, line.place);
      lines_[fields["spec"].text()][fields["sample"].integer(0)] = line.fields;
    }
  }

  bool has(const std::string& spec, int64_t sample) { return lines_[spec].contains(sample); }

  void add(const std::string& spec, int64_t sample, const std::string& task, const detail::Outcome& outcome) {
    if (has(spec, sample)) return;
    const OrderedJson line{{"spec", spec},
                           {"sample", sample},
                           {"task", task},
                           {"text", outcome.text},
                           {"score", outcome.score},
                           {"kl", outcome.kl},
                           {"context_tokens", outcome.cache.tokens},
                           {"cache_bytes", outcome.cache.bytes},
                           {"measured_ratio", outcome.cache.compression_ratio()},
                           {"compress_s", outcome.compress_seconds},
                           {"decode_steps", outcome.decode_steps},
                           {"decode_s", outcome.decode_seconds}};
    journal_.append(line);
    lines_[spec][sample] = line;
    std::ranges::for_each(outcome.warnings, warn);
  }

  OrderedJson summary(const std::string& spec, bool is_text) const {
    const auto column = [&](const char* key) {
      std::vector<double> values;
      for (const auto& entry : lines_.at(spec)) values.push_back(Field(entry.second, "samples.jsonl")[key].number());
      return values;
    };
    const auto mean = [&](const char* key) { return detail::mean_interval(column(key)).mean; };
    const detail::Interval score =
        is_text ? detail::mean_interval(column("score")) : detail::score_interval(column("score"));
    // For text, the score is the geometric mean of its tokens' probabilities, so that higher is better everywhere.
    const auto shown = [&](double value) { return is_text ? std::exp(value) : value; };
    OrderedJson result{
        {"score", shown(score.mean)}, {"score_low", shown(score.low)}, {"score_high", shown(score.high)}};
    if (is_text)
      result.update({{"perplexity", shown(-score.mean)},
                     {"perplexity_low", shown(-score.high)},
                     {"perplexity_high", shown(-score.low)}});
    result.update({{"kl", mean("kl")},
                   {"cache_bytes", std::llround(mean("cache_bytes"))},
                   {"measured_ratio", mean("measured_ratio")},
                   {"decode_tok_s", mean("decode_steps") / mean("decode_s")},
                   {"compress_s", mean("compress_s")},
                   {"context_tokens", mean("context_tokens")},
                   {"samples", lines_.at(spec).size()}});
    return result;
  }

 private:
  detail::Journal journal_;
  std::map<std::string, std::map<int64_t, Json>> lines_;
};

class Eval {
 public:
  void add_flags(CLI::App& app) {
    model_.add_to(app);
    app.add_option("--data", data_, "Rows with context, question and answer; or, for perplexity, a text");
    app.add_option("--task", tasks_, "needle, multi_key, multi_value, variable_tracking, frequent_words; or perplexity")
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
    std::vector<SweepFlags::Setting> sweep = sweep_.make();
    read_data();
    const Pipeline pipeline = model_.load_pipeline();
    const std::vector<Sample> samples = make_samples(pipeline);
    std::vector<AnyPress> presses;
    presses.reserve(sweep.size());
    for (const SweepFlags::Setting& setting : sweep) presses.push_back(bind_press(setting.press, pipeline.model()));
    options_.cache = cache_.options();
    options_.cache.session.seed = seed_;
    detail::Evaluator evaluator(pipeline, presses, options_);
    for (const Sample& sample : samples) evaluator.check(sample);

    OrderedJson settings = describe(pipeline, samples);
    Outcomes outcomes(out_, settings);
    measure(evaluator, samples, presses, outcomes);

    const auto result = [&](const SweepFlags::Setting& setting, const std::string& spec) {
      OrderedJson line = setting.json();
      line.update(outcomes.summary(spec, is_text_));
      return line;
    };
    std::vector<OrderedJson> results;
    results.reserve(sweep.size());
    for (const SweepFlags::Setting& setting : sweep) results.push_back(result(setting, setting.press.spec()));
    settings.update({{"device", pipeline.model().info()->layers[0].device.str()},
                     {"threads", at::get_num_threads()},
                     {"kvpress", KVPRESS_VERSION}});
    const Report report(std::move(results), result({uncompressed}, uncompressed), settings);
    detail::write_atomically(out_ / "results.jsonl", report.lines());
    detail::write_atomically(out_ / "report.html", report.html());
    detail::write_atomically(out_ / "quality.svg", report.quality_svg());
    report.show();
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
    if (is_text_) text_ = read_input(data_);
    if (!is_text_ && !data_.empty()) rows_ = detail::read_samples(data_);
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

  OrderedJson describe(const Pipeline& pipeline, std::span<const Sample> samples) const {
    uint64_t state = detail::digest(0, text_);
    for (const Sample& sample : samples) {
      state = detail::digest(state, detail::dump({sample.context, sample.question, sample.answer_prefix, sample.answers,
                                                  sample.task, sample.max_new_tokens}));
    }
    return {{"model", model_.name},
            {"dtype", c10::toString(pipeline.model().info()->dtype)},
            {"cache_dtype", cache_.type},
            {"prefill_chunk", cache_.prefill_chunk},
            {"query_aware", options_.query_aware},
            {"tasks", tasks_},
            {"data", data_},
            {"context_tokens", is_text_ || data_.empty() ? Json(context_tokens_) : Json()},
            {"samples", samples.size()},
            {"seed", seed_},
            {"samples_digest", fmt::format("{:016x}", state)}};
  }

  static void measure(detail::Evaluator& evaluator, std::span<const Sample> samples, std::span<const AnyPress> presses,
                      Outcomes& outcomes) {
    std::vector<int64_t> waiting;
    for (int64_t i = 0; i < std::ssize(samples); ++i) {
      if (std::ranges::any_of(presses, [&](const AnyPress& press) { return !outcomes.has(press.spec(), i); }))
        waiting.push_back(i);
    }
    ProgressBar bar("eval");
    int64_t done = 0;
    for (const int64_t i : waiting) {
      outcomes.add(uncompressed, i, samples[i].task, evaluator.begin(samples[i]));
      for (const AnyPress& press : presses) {
        if (!outcomes.has(press.spec(), i)) outcomes.add(press.spec(), i, samples[i].task, evaluator.evaluate(press));
        bar.update(++done, std::ssize(waiting) * std::ssize(presses));
      }
    }
  }

  ModelFlags model_;
  SweepFlags sweep_;
  CacheFlags cache_;
  detail::EvaluationOptions options_;
  std::string data_;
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
