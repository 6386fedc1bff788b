#include "cli/flags.hpp"
#include "cli/terminal.hpp"
#include "sweep/evaluation.hpp"
#include "sweep/sweep.hpp"

namespace kvpress::cli {
namespace {

class Eval {
 public:
  void add_flags(CLI::App& app) {
    model_.add_to(app);
    model_.add_prompt_flags_to(app);
    app.add_option(
        "--data", source_.data,
        "Rows with context, question and answer, SQuAD's format, or the teacher's problems; for perplexity, a text");
    app.add_option("--mode", source_.mode, "Of problems: math, medcalc, medxpertqa or ruler; by default from the data");
    app.add_flag("--plain-rows", source_.plain_rows,
                 "Ask SQuAD's flat rows as they stand: each question as written, about its own paragraph");
    add_encoding_flag(app, source_.encoding);
    app.add_option("--task,--tasks", source_.tasks,
                   "needle, multi_key, multi_value, variable_tracking, frequent_words; or perplexity")
        ->delimiter(',');
    app.add_option("--context-tokens", source_.context_tokens,
                   "Of each generated sample or window of text. If given, SQuAD's articles are cut to it")
        ->transform(at_least(1))
        ->default_str(std::to_string(detail::SampleSource::default_context_tokens));
    app.add_option("--distractors", source_.distractors,
                   "Facts like the needle in each generated sample; a folder that resumes keeps its own")
        ->transform(at_least(0))
        ->default_str(std::to_string(detail::SampleSource::default_distractors));
    app.add_option("--haystack", source_.haystack, "A text to hide the needles in, in place of generated filler");
    app.add_option("--samples", source_.count, "For each task (20 by default), or the most to take from --data")
        ->transform(at_least(1));
    app.add_option("--max-new-tokens", source_.max_new_tokens,
                   "In place of each sample's own; for perplexity, tokens to predict (128)")
        ->transform(at_least(1));
    app.add_option("--seed", seed_, "For the tasks and for random presses")->capture_default_str();
    sweep_.add_to(app);
    cache_.add_to(app);
    app.add_flag("--query-aware", query_aware_, "Compress the question with the context");
    add_keep_prompt_flag(app, keep_prompt_);
    ranks_.add_to(app);
    app.add_option("--batch-size", batch_size_, "Questions about one context that are answered together")
        ->transform(at_least(1))
        ->capture_default_str();
    app.add_option("--out", out_, "The folder for results.jsonl and report.html; a stopped sweep resumes there")
        ->required();
  }

  void run() {
    const reasoning::Rank rank = ranks_.settle(model_);
    detail::Evaluation evaluation{.setup = model_.setup(sweep_.plugins),
                                  .source = source_,
                                  .sweep = sweep_.make(),
                                  .cache_types = cache_.types(),
                                  .cache = {.prefill_chunk = cache_.prefill_chunk},
                                  .query_aware = query_aware_,
                                  .keep_prompt = keep_prompt_,
                                  .batch_size = batch_size_,
                                  .folder = out_,
                                  .rank = rank};
    evaluation.cache.session.seed = seed_;
    const auto result = detail::run_evaluation(evaluation, sweep_.plugins.registry(), model_.driver());
    if (!result) return;
    show(result->report.table());
    print("\n");
    show(result->report.change_table());
    std::ranges::for_each(result->warnings, warn);
    note("wrote " + result->page.string());
  }

 private:
  ModelFlags model_;
  SweepFlags sweep_;
  CacheSweepFlags cache_;
  detail::SampleSource source_{.read_text = read_input};
  RankFlags ranks_;
  bool query_aware_ = false;
  bool keep_prompt_ = false;
  int64_t batch_size_ = detail::Evaluation().batch_size;
  uint64_t seed_ = 0;
  std::filesystem::path out_;
};

}  // namespace

void add_eval(CLI::App& program) {
  add_command<Eval>(program, "eval",
                    "Measure what presses, ratios and cache types cost in quality, and save in memory");
}

}  // namespace kvpress::cli
