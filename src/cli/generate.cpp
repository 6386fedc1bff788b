#include "cli/answer_flags.hpp"
#include "cli/reply_stream.hpp"
#include "cli/terminal.hpp"
#include "prompt/document_prompt.hpp"

namespace kvpress::cli {
namespace {

class Generate {
 public:
  void add_flags(CLI::App& app) {
    flags_.add_to(app);
    add_repeated(app, "--question", questions_, "Give it once for each question");
    app.add_option("--answer-prefix", answer_prefix_, "Text that each answer continues");
    CLI::Option* const json = app.add_flag("--json", json_, "Print the results as JSON");
    app.add_flag("--show-kept", show_kept_, "List the tokens that each head kept")->needs(json);
  }

  void run() {
    if (!flags_.load_file.empty() && flags_.context_files.empty() && flags_.cache.prefill_chunk > 0)
      throw InputError("--load-cache excludes --prefill-chunk, unless --context adds a document");
    const AnyPress press = flags_.make_press();
    const std::vector<Document> documents = flags_.read_documents();
    if (questions_.empty()) questions_.emplace_back();

    const detail::Stopwatch watch;
    const Pipeline pipeline = flags_.model.load_pipeline();
    const AnyPress bound = bind_press(press, pipeline.model());
    flags_.check_save_file(pipeline, bound);
    std::optional<Context> context;
    if (!flags_.load_file.empty()) context = load(pipeline, bound);
    const double load_seconds = watch.seconds();
    compress(pipeline, documents, bound, context);
    warn_all(context->session);
    if (!flags_.save_file.empty()) context->save(flags_.save_file);
    if (!json_) summarize_choices(context->session.choices());

    const CacheStats after_context = context->session.stats();
    OrderedJson result{{"press", context->session.press().spec()},
                       {"context_tokens", context->tokens()},
                       {"cache", describe_cache(context->session, show_kept_)},
                       {"answers", OrderedJson::array()},
                       {"timing",
                        {{"load_s", load_seconds},
                         {"prefill_s", context->prefill_seconds},
                         {"compress_s", context->session.compress_seconds()}}}};
    result["timing"]["decode_s"] = answer_all(pipeline, context, result["answers"]);
    if (json_) {
      print_json(result);
    } else if (bound || !flags_.load_file.empty()) {
      summarize_cache("context", after_context);
    }
    if (const int signal = CaughtSignals::take()) std::raise(signal);
  }

 private:
  Context load(const Pipeline& pipeline, const AnyPress& asked) const {
    Context context = pipeline.load_context(
        flags_.load_file, [&](const std::string& saved) { return flags_.saved_press(saved, asked, pipeline.model()); });
    context.session.set_cache_limit(flags_.cache_limit);
    context.enable_thinking = context.enable_thinking || flags_.enable_thinking;
    return context;
  }

  /// Makes `context`, or adds to it.
  void compress(const Pipeline& pipeline, const std::vector<Document>& documents, const AnyPress& press,
                std::optional<Context>& context) const {
    ProgressBar bar("prefill");
    CompressOptions options = flags_.compress_options();
    options.progress = bar.callback();
    // It fails before the long part, and before some questions are answered and others not.
    const bool asks = flags_.generate.max_new_tokens > 0;
    options.question_tokens =
        !asks ? 0 : detail::check_questions(pipeline, context, documents, press, options, questions_, answer_prefix_);
    if (context) {
      pipeline.add_documents(*context, documents, options);
    } else {
      context = pipeline.compress_documents(documents, press, options);
    }
  }

  /// Returns the seconds that the answers took.
  double answer_all(const Pipeline& pipeline, std::optional<Context>& context, OrderedJson& answers) const {
    const CaughtSignals signals;
    double seconds = 0;
    for (size_t i = 0; i < questions_.size() && CaughtSignals::peek() == 0; ++i) {
      Context own = context->fork();
      if (i + 1 == questions_.size()) context.reset();  // A decoding press can then free what it evicts.
      if (!json_ && questions_.size() > 1) print("> " + printable(questions_[i], true) + "\n");
      const Answer answer =
          pipeline.answer(std::move(own), questions_[i], streamed({flags_.generate, answer_prefix_}, !json_));
      if (!json_) print("\n");
      warn_all(answer.session);
      const AnyPress& press = answer.session.press();
      if (!json_ && press && (press->schedule().decoding || press->schedule().question))
        summarize_cache("context and answer", answer.session.stats());
      seconds += answer.question_seconds + answer.decode_seconds;
      answers.push_back(describe_answer(answer, show_kept_));
    }
    return seconds;
  }

  AnswerFlags flags_;
  std::vector<std::string> questions_;
  std::string answer_prefix_;
  bool json_ = false;
  bool show_kept_ = false;
};

}  // namespace

void add_generate(CLI::App& program) {
  add_command<Generate>(program, "generate", "Answer questions about a context from its compressed cache");
}

}  // namespace kvpress::cli
