#include "core/fail.hpp"
#include "prompt/prompt_encoder.hpp"
#include "reasoning/lessons.hpp"
#include "reasoning/rows.hpp"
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
  int64_t think_tokens = 0;
  bool has_think_tags = false;
};

/// Another tool's prompt, or one that was recovered from its teacher's text, may have it already.
bool carries_template(const Pipeline& pipeline, const Row& row) {
  const std::string closing = pipeline.chat().frame("", {.enable_thinking = true}).after_question;
  return pipeline.chat().exists() && !trim(closing).empty() && row.prompt.ends_with(trim(closing));
}

/// The row's prompt in the chat template, as the encoder takes it.
std::string framed_prompt(const Pipeline& pipeline, const PromptEncoder& encoder, const Row& row) {
  std::string_view message = row.prompt;
  if (carries_template(pipeline, row) && !pipeline.prompt_options().control_tokens_as_text) return row.prompt + "\n";
  if (carries_template(pipeline, row) && row.meta.role == reasoning::Meta::Role::unknown) {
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
  // Only for a row that does not say does the student's vocabulary decide.
  const bool tagged = is_opened || had_think_tags(row).value_or(pipeline.tokenizer().find(think_close).has_value());
  if (tagged && !is_opened) prompt += fmt::format("{}\n", think_open);

  // A trace from elsewhere may come with its tags, and with the answer after them.
  const std::string thought = split_reply(row.think, PromptThinking::opened).thought;
  const std::vector<TokenId> trace = encoder.encode_continuation(encoder.protect(thought));
  StudentInput input{.context = encoder.encode(prompt),
                     .closing = encoder.encode_continuation(tagged ? "\n</think>\n\n" : "\n\nFinal answer:"),
                     .think_tokens = std::ssize(trace),
                     .has_think_tags = tagged};
  input.prompt_tokens = std::ssize(input.context);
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

}  // namespace

void study(const Pipeline& pipeline, Lessons lessons, std::span<const Method> methods, const StudentOptions& options) {
  TraceReader reader(pipeline, methods, options);
  const auto input_for = [&](const Lesson& lesson) {
    return student_input(pipeline, *lesson.row, methods[lesson.method], options.compress_prompt_kv);
  };
  const auto prepare = [&](Lesson& lesson) -> std::string {
    const Method& method = methods[lesson.method];
    lesson.meta = {.role = reasoning::Meta::Role::student, .method = method.name, .mem_len = method.mem_len};
    if (!lesson.row->meta.skip_reason.empty()) return "the row was too long for the teacher";
    const StudentInput input = input_for(lesson);
    lesson.meta.think_tags = input.has_think_tags;
    lesson.meta.prompt_tokens = input.prompt_tokens;
    lesson.meta.think_tokens = input.think_tokens;
    return length_obstacle(pipeline.model(), std::ssize(input.context) + std::ssize(input.closing));
  };
  const auto start = [&](Lesson& lesson, const GenerateOptions& generate) {
    StudentInput input = input_for(lesson);
    Session session = reader.read(lesson, input, generate.seed);
    warn_without_template(pipeline, session);
    record_cache(lesson.meta, session);
    return GenerationRequest{std::move(session), std::move(input.closing), generate};
  };
  const auto finish = [&](const Generation& reply, Row& row) {
    const AnyPress& press = reply.session.press();
    if (press && !press->schedule().context) record_cache(row.meta, reply.session);  // It compressed only later.
    row.student_text = trim(reply_text(pipeline.tokenizer(), reply.tokens, reply.stopped));
  };
  lessons.give(pipeline.model(), {prepare, start, finish}, options.generate, options.batch_size);
}

}  // namespace kvpress::detail

void kvpress::reasoning::run_student(const Pipeline& pipeline, std::span<const Row> traces,
                                     const StudentOptions& options, const RowSink& sink) {
  detail::study(pipeline, detail::Lessons::of(traces, sink), {&options.method, 1}, options);
}
