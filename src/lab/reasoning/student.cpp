#include "core/fail.hpp"
#include "core/hash.hpp"
#include "prompt/prompt_encoder.hpp"
#include "reasoning/meta.hpp"
#include "reasoning/roles.hpp"
#include "store/driver.hpp"
#include "store/shared_prefill.hpp"
#include "text/thinking.hpp"
#include "text/unicode.hpp"

namespace kvpress::detail {
namespace {

using reasoning::Method;
using reasoning::Row;
using reasoning::StudentOptions;

/// A student's input: it prefills the prompt and the trace, and then feeds the closing.
struct StudentInput {
  std::vector<TokenId> context;
  int64_t prompt_tokens = 0;  ///< In `context`
  std::vector<TokenId> closing;
  std::string thought;
  OrderedJson meta;
};

/// As the teacher's row shows. Only for a row that does not say does the student's vocabulary decide.
bool wants_think_tags(const Pipeline& pipeline, const Row& row) {
  const Json meta = parse_json(row.meta, row.place);
  return had_think_tags(row, Field(meta, row.place)).value_or(pipeline.tokenizer().find(think_close).has_value());
}

/// Another tool's prompt, or one that was recovered from its teacher's text, may have it already.
bool carries_template(const Pipeline& pipeline, const Row& row) {
  const std::string closing = pipeline.chat().frame("", {.enable_thinking = true}).after_question;
  return pipeline.chat().exists() && !trim(closing).empty() && row.prompt.ends_with(trim(closing));
}

/// The row's prompt in the chat template, as the encoder takes it.
std::string framed_prompt(const Pipeline& pipeline, const PromptEncoder& encoder, const Row& row) {
  std::string_view message = row.prompt;
  if (carries_template(pipeline, row) && !pipeline.prompt_options().control_tokens_as_text) return row.prompt + "\n";
  if (carries_template(pipeline, row) && !Json::parse(row.meta).contains("role")) {
    // The template's own tokens around the message are real, and only those.
    const PromptFrame probe = pipeline.chat().frame("x", {.enable_thinking = true});
    const std::string_view opening = trim_left(std::string_view(probe.context).substr(0, probe.context.rfind('x')));
    const std::string_view closing = trim_right(probe.after_question);
    if (message.starts_with(opening) && message.substr(opening.size()).ends_with(closing)) {
      message = message.substr(opening.size(), message.size() - opening.size() - closing.size());
    } else if (trim_left(row.teacher_text).starts_with(message)) {
      fail(
          "{}: the prompt in teacher_text has other turns than one message in this model's template; "
          "--allow-control-tokens feeds it as it is",
          row.place);
    }
  }
  const PromptFrame frame = pipeline.chat().frame(encoder.protect(message), {.enable_thinking = true});
  return frame.context + frame.after_question;
}

StudentInput student_input(const Pipeline& pipeline, const Row& row, const Method& method, bool compress_prompt_kv) {
  const PromptEncoder encoder(pipeline);
  const PromptFrame frame = pipeline.chat().frame("", {.enable_thinking = true});
  std::string prompt = framed_prompt(pipeline, encoder, row);
  const bool is_opened =
      thinking_after(frame.after_question) == PromptThinking::opened || trim(prompt).ends_with(think_open);
  const bool tagged = is_opened || wants_think_tags(pipeline, row);
  if (tagged && !is_opened) prompt += fmt::format("{}\n", think_open);

  StudentInput input{encoder.encode(prompt)};
  // A trace from elsewhere may come with its tags, and with the answer after them.
  input.thought = split_reply(row.think, PromptThinking::opened).thought;
  const std::vector<TokenId> trace = encoder.encode_continuation(encoder.protect(input.thought));
  input.prompt_tokens = std::ssize(input.context);
  input.closing = encoder.encode_continuation(tagged ? "\n</think>\n\n" : "\n\nFinal answer:");
  input.meta = {{"prompt_tokens", input.prompt_tokens}, {"think_tokens", trace.size()}, {"think_tags", tagged}};
  if (method.trace != Method::Trace::none) input.context.insert(input.context.end(), trace.begin(), trace.end());
  if (method.trace == Method::Trace::tail) {
    const auto first = input.context.begin() + (compress_prompt_kv ? 0 : input.prompt_tokens);
    input.context.erase(first, input.context.end() - std::min(method.mem_len, input.context.end() - first));
  }
  return input;
}

/// Makes the students' caches, and keeps a trace's prefill for as long as its row's lessons follow each other.
class TraceReader {
 public:
  TraceReader(const Pipeline& pipeline, std::span<const Method> methods, const StudentOptions& options)
      : model_(pipeline.model()),
        methods_(methods),
        options_(options),
        prefill_{.chunk = options.cache.prefill_chunk, .prompt = pipeline.prompt_info(true)},
        shares_(std::ranges::count(methods, Method::Trace::whole, &Method::trace) > 1) {
    for (const Method& method : methods) {
      presses_.push_back(method.press.bound_to(model_.info()));
      if (method.press) needs_.include(method.press->needs());
    }
  }

  Session read(const Lesson& lesson, const StudentInput& input, uint64_t seed) {
    SessionOptions settings = options_.cache.session;
    settings.protected_tokens = options_.compress_prompt_kv ? 0 : input.prompt_tokens;
    settings.seed = seed;
    const AnyPress& press = presses_[lesson.method];
    if (!shares_ || methods_[lesson.method].trace != Method::Trace::whole) {
      Session session(model_.info(), press, settings);
      model_.prefill(session, input.context, prefill_);
      return session;
    }
    if (!shared_ || lesson.row != shared_row_) shared_.emplace(model_, input.context, needs_, settings, prefill_);
    shared_row_ = lesson.row;
    return shared_->compress(press, cache_type_of(settings));
  }

 private:
  Model model_;
  std::span<const Method> methods_;
  const StudentOptions& options_;
  PrefillOptions prefill_;
  bool shares_;
  std::vector<AnyPress> presses_;
  Needs needs_;
  std::optional<SharedPrefill> shared_;
  const Row* shared_row_ = nullptr;
};

void record_cache(OrderedJson& meta, const Session& session) {
  meta.update({{"kept_per_head", session.stats().entries_per_head()}, {"cache_bytes", session.stats().bytes}});
}

}  // namespace

void study(const Pipeline& pipeline, std::span<const Lesson> lessons, std::span<const Method> methods,
           const StudentOptions& options, const LessonSink& sink, Portion portion) {
  options.generate.validate();
  const Model& model = pipeline.model();
  TraceReader reader(pipeline, methods, options);
  std::vector<OrderedJson> roles;
  for (const Method& method : methods)
    roles.push_back({{"role", "student"}, {"method", method.name}, {"mem_len", method.mem_len}});
  const auto input_of = [&](const Lesson& lesson) {
    return student_input(pipeline, *lesson.row, methods[lesson.method], options.compress_prompt_kv);
  };
  const auto obstacle = [&](const Lesson& lesson) -> std::string {
    const Row& row = *lesson.row;
    if (const Json meta = parse_json(row.meta, row.place); was_skipped(Field(meta, row.place)))
      return "the row was too long for the teacher";
    const StudentInput input = input_of(lesson);
    return length_obstacle(model, input.context.size() + input.closing.size());
  };
  const std::vector<Lesson> runnable = runnable_lessons(lessons, obstacle, roles, sink, portion);

  std::map<int64_t, OrderedJson> metas;
  const auto start = [&](size_t i) {
    const Row& row = *runnable[i].row;
    StudentInput input = input_of(runnable[i]);
    GenerateOptions generate = options.generate;
    generate.seed = mix(options.generate.seed, row.index);
    Session session = reader.read(runnable[i], input, generate.seed);
    warn_without_template(pipeline, session);
    record_cache(metas[static_cast<int64_t>(i)] = std::move(input.meta), session);
    return GenerationRequest{std::move(session), std::move(input.closing), generate};
  };
  generate_each(model, runnable.size(), options.batch_size, start, [&](int64_t i, const Generation& reply) {
    const auto [source, method] = runnable[i];
    OrderedJson meta = std::move(metas.extract(i).mapped());
    const AnyPress& press = methods[method].press;
    if (press && !press->schedule().context) record_cache(meta, reply.session);  // It compressed only later.
    meta.update(roles[method]);
    meta.update({{"generated_tokens", reply.tokens.size()},
                 {"finish_reason", reply.stopped ? "stop" : "length"},
                 {"batch_size", options.batch_size}});
    Row row = *source;
    row.student_text = trim(reply_text(pipeline.tokenizer(), reply.tokens, reply.stopped));
    row.meta = dump(meta);
    sink(method, row, reply.session.warnings());
  });
}

}  // namespace kvpress::detail

namespace kvpress::reasoning {

void run_student(const Pipeline& pipeline, std::span<const Row> traces, const StudentOptions& options,
                 const RowSink& sink) {
  const auto pass_on = [&](size_t /*method*/, const Row& row, auto warnings) { sink(row, warnings); };
  detail::study(pipeline, detail::all_lessons(traces), {&options.method, 1}, options, pass_on,
                detail::Portion::whole_job);
}

}  // namespace kvpress::reasoning
