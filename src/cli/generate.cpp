#include <unistd.h>

#include "cli/flags.hpp"
#include "cli/outputs.hpp"
#include "cli/terminal.hpp"
#include "core/fail.hpp"
#include "pipeline/prompt_encoder.hpp"

namespace kvpress::cli {
namespace {

class Generate {
 public:
  void add_flags(CLI::App& app) {
    model_.add_to(app);
    model_.add_prompt_flags_to(app);
    app.add_option("--context", context_file_, "A text file, or - for standard input");
    add_encoding_flag(app, encoding_);
    add_repeated(app, "--question", questions_, "Give it once for each question");
    app.add_option("--answer-prefix", answer_.answer_prefix, "Text that each answer continues");
    press_.add_to(app);
    cache_.add_to(app);
    app.add_option("--max-new-tokens", answer_.generate.max_new_tokens, "For each answer")
        ->transform(at_least(0))
        ->capture_default_str();
    add_sampling_flags(app, answer_.generate);
    app.add_flag("--enable-thinking", enable_thinking_, "Let a reasoning model think first");
    app.add_option("--save-cache", save_file_, "Write the compressed context to this file");
    CLI::Option* const load = app.add_option("--load-cache", load_file_, "Answer from a saved context");
    for (const char* const fixed : {"--context", "--prefill-chunk"}) load->excludes(fixed);
    CLI::Option* const json = app.add_flag("--json", json_, "Print the results as JSON");
    app.add_flag("--show-kept", show_kept_, "List the tokens that each head kept")->needs(json);
  }

  void run() {
    answer_.generate.validate();
    const AnyPress press = press_.make();
    const std::string document = context_file_.empty() ? "" : read_input(context_file_, encoding_);
    if (questions_.empty()) questions_.emplace_back();

    const detail::Stopwatch watch;
    const Pipeline pipeline = model_.load_pipeline();
    const AnyPress bound = bind_press(press, pipeline.model());
    if (!save_file_.empty())
      Inputs().add(context_file_).add(press_.plugins.files).add(pipeline).add(bound).check_output(save_file_);
    const double load_seconds = watch.seconds();
    Context context = load_file_.empty() ? compress(pipeline, document, bound) : load(pipeline, bound);
    warn_all(context.session);
    if (!save_file_.empty()) context.save(save_file_);

    OrderedJson result{{"press", context.session.press().spec()},
                       {"context_tokens", context.tokens()},
                       {"cache", describe(context.session)},
                       {"answers", OrderedJson::array()},
                       {"timing",
                        {{"load_s", load_file_.empty() ? load_seconds : watch.seconds()},
                         {"prefill_s", context.prefill_seconds},
                         {"compress_s", context.session.compress_seconds()}}}};
    const CacheStats after_context = context.session.stats();
    double decode_seconds = 0;
    for (size_t i = 0; i < questions_.size(); ++i) {
      const bool is_last = i + 1 == questions_.size();
      const Answer answer =
          ask(pipeline, {is_last ? std::move(context.session) : context.session.fork(), context.enable_thinking},
              questions_[i]);
      decode_seconds += answer.question_seconds + answer.decode_seconds;
      result["answers"].push_back({{"text", answer.text},
                                   {"token_ids", answer.tokens},
                                   {"logprobs", answer.logprobs},
                                   {"finish_reason", answer.stopped ? "stop" : "length"},
                                   {"cache", describe(answer.session)}});
    }
    result["timing"]["decode_s"] = decode_seconds;
    if (json_) return print_json(result);
    if (bound || !load_file_.empty()) summarize("context", after_context);
  }

 private:
  /// Fails before the long part, and before some questions are answered and others not.
  void check_questions(const Pipeline& pipeline, int64_t context_tokens, bool enable_thinking) const {
    if (answer_.generate.max_new_tokens == 0) return;
    const detail::PromptEncoder encoder(pipeline);
    for (size_t i = 0; i < questions_.size(); ++i) {
      encoder.check_fit(fmt::format("question {}", i + 1), context_tokens, questions_[i], answer_.answer_prefix,
                        enable_thinking);
    }
  }

  Context compress(const Pipeline& pipeline, const std::string& document, const AnyPress& press) const {
    check_questions(pipeline, std::ssize(pipeline.context_tokens(document, enable_thinking_)), enable_thinking_);
    ProgressBar bar("prefill");
    CompressOptions options = cache_.options();
    options.session.seed = answer_.generate.seed;
    options.enable_thinking = enable_thinking_;
    options.progress = bar.callback();
    return pipeline.compress(document, press, options);
  }

  Context load(const Pipeline& pipeline, const AnyPress& asked) const {
    Context context = pipeline.load_context(load_file_, [&](const std::string& saved) {
      if (!press_.spec.empty() && asked.spec() != saved) {
        detail::fail("{} was saved with the press {}; leave out --press, or give that one", load_file_, saved);
      }
      return bind_press(press_.plugins.registry().make(saved), pipeline.model());
    });
    if (cache_.type != "auto") warn("a loaded cache keeps the type it was saved with, whatever --cache-dtype says");
    context.enable_thinking = context.enable_thinking || enable_thinking_;
    check_questions(pipeline, context.session.tokens_seen(), context.enable_thinking);
    return context;
  }

  Answer ask(const Pipeline& pipeline, Context context, const std::string& question) const {
    AnswerOptions options = answer_;
    const bool to_terminal = isatty(STDOUT_FILENO) != 0;
    if (!json_)
      options.on_text = [&](std::string_view text) { print(to_terminal ? printable(text) : std::string(text)); };
    if (!json_ && questions_.size() > 1) print("> " + printable(question, true) + "\n");
    Answer answer = pipeline.answer(std::move(context), question, options);
    if (!json_) print("\n");
    warn_all(answer.session);
    const AnyPress& press = answer.session.press();
    if (!json_ && press && (press->schedule().decoding || press->schedule().question))
      summarize("context and answer", answer.session.stats());
    return answer;
  }

  static void summarize(std::string_view what, const CacheStats& stats) {
    note(fmt::format("{} tokens of {}, {:.0f}% evicted: the cache holds {} in place of {}", stats.tokens, what,
                     100 * stats.compression_ratio(), format_bytes(stats.bytes),
                     format_bytes(stats.uncompressed_bytes)));
  }

  OrderedJson describe(const Session& session) const {
    const CacheStats stats = session.stats();
    OrderedJson cache{{"entries", stats.entries},
                      {"bytes", stats.bytes},
                      {"uncompressed_bytes", stats.uncompressed_bytes},
                      {"peak_bytes", stats.peak_bytes},
                      {"press_state_bytes", stats.press_state_bytes},
                      {"compression_ratio", stats.compression_ratio()}};
    if (show_kept_) cache["kept"] = session.kept();
    return cache;
  }

  ModelFlags model_;
  PressFlags press_;
  CacheFlags cache_;
  AnswerOptions answer_;
  std::string context_file_;
  std::string encoding_;
  std::vector<std::string> questions_;
  std::string save_file_;
  std::string load_file_;
  bool enable_thinking_ = false;
  bool json_ = false;
  bool show_kept_ = false;
};

}  // namespace

void add_generate(CLI::App& program) {
  add_command<Generate>(program, "generate", "Answer questions about a context from its compressed cache");
}

}  // namespace kvpress::cli
