#include "cli/flags.hpp"
#include "cli/terminal.hpp"
#include "sweep/evaluation.hpp"

namespace kvpress::cli {
namespace {

class Eval {
 public:
  void add_flags(CLI::App& app) {
    detail::SampleSource& source = evaluation_.source;
    detail::EvaluationOptions& options = evaluation_.options;
    model_.add_to(app);
    model_.add_prompt_flags_to(app);
    app.add_option(
        "--data", source.data,
        "Rows with context, question and answer, SQuAD's format, or the teacher's problems; for perplexity, a text");
    app.add_option("--mode", source.mode, "Of problems: math, medcalc, medxpertqa or ruler; by default from the data");
    app.add_flag("--plain-rows", source.plain_rows,
                 "Ask SQuAD's flat rows as they stand: each question as written, about its own paragraph");
    add_encoding_flag(app, source.encoding);
    app.add_option("--task,--tasks", source.tasks,
                   "needle, multi_key, multi_value, variable_tracking, frequent_words, dense; or perplexity")
        ->delimiter(',');
    app.add_option("--context-tokens", source.context_tokens,
                   "Of each generated sample or window of text. If given, SQuAD's articles are cut to it")
        ->transform(at_least(1))
        ->default_str(std::to_string(detail::SampleSource::default_context_tokens));
    app.add_option("--distractors", source.distractors,
                   "Facts like the needle in each generated sample; a folder that resumes keeps its own")
        ->transform(at_least(0))
        ->default_str(std::to_string(detail::SampleSource::default_distractors));
    app.add_option("--haystack", source.haystack, "A text to hide the needles in, in place of generated filler");
    app.add_option("--samples", source.count, "For each task (20 by default), or the most to take from --data")
        ->transform(at_least(1));
    app.add_option("--max-new-tokens", source.max_new_tokens,
                   "In place of each sample's own; for perplexity, tokens to predict (128)")
        ->transform(at_least(1));
    app.add_option("--seed", options.cache.session.seed, "For the tasks and for random presses")->capture_default_str();
    sweep_.add_to(app);
    add_cache_sweep_flags(app, cache_types_, options.cache.prefill_chunk);
    app.add_flag("--query-aware", options.query_aware, "Compress the question with the context");
    add_keep_prompt_flag(app, options.keep_prompt);
    ranks_.add_to(app);
    add_count(app, "--batch-size", options.batch_size, 1, "Questions about one context that are answered together");
    app.add_option("--out", evaluation_.folder,
                   "The folder for results.jsonl and report.html; a stopped sweep resumes there")
        ->required();
  }

  void run() {
    evaluation_.setup = ranks_.settle(model_, sweep_.plugins);
    evaluation_.sweep = sweep_.make();
    for (const std::string& name : cache_types_) evaluation_.cache_types.push_back(detail::cache_type_named(name));
    const auto report = detail::run_evaluation(evaluation_, sweep_.plugins.registry(), model_.driver());
    if (!report) return;
    show(report->table);
    print("\n");
    show(report->change_table);
    std::ranges::for_each(report->warnings, warn);
    note("wrote " + report->page.string());
  }

 private:
  ModelFlags model_;
  SweepFlags sweep_;
  std::vector<std::string> cache_types_{"auto"};
  RankFlags ranks_;
  detail::Evaluation evaluation_{.source = {.read_text = read_input}};
};

}  // namespace

void add_eval(CLI::App& program) {
  add_command<Eval>(program, "eval",
                    "Measure what presses, ratios and cache types cost in quality, and save in memory");
}

}  // namespace kvpress::cli
