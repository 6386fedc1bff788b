#include <kvpress/reasoning/teacher_student.hpp>

#include "core/fail.hpp"
#include "core/hash.hpp"
#include "core/json.hpp"
#include "pipeline/prompt_encoder.hpp"
#include "reasoning/meta.hpp"
#include "reasoning/roles.hpp"
#include "text/thinking.hpp"
#include "text/unicode.hpp"

namespace kvpress::detail {
namespace {

using reasoning::Method;
using reasoning::Row;
using reasoning::RowSink;
using reasoning::StudentOptions;
using reasoning::TeacherOptions;

const char* thinking_name(SplitReply::Thinking thinking) {
  if (thinking == SplitReply::Thinking::none) return "none";
  return thinking == SplitReply::Thinking::finished ? "finished" : "cut_off";
}

/// Why a row of so many tokens cannot run. Empty if it can.
std::string length_obstacle(const Model& model, size_t tokens) {
  const int64_t limit = model.info()->max_positions;
  if (static_cast<int64_t>(tokens) <= limit) return "";
  return fmt::format("the row has {} tokens, but the model's maximum length is {}", tokens, limit);
}

/// Returns the rows that have no `obstacle`. Each other one goes to the sink at once, with `meta` and no reply.
std::vector<const Row*> runnable_problems(std::span<const Row> rows,
                                          const std::function<std::string(const Row&)>& obstacle,
                                          const OrderedJson& meta, const RowSink& sink, Portion portion) {
  std::vector<const Row*> runnable;
  std::vector<std::pair<const Row*, std::string>> skipped;
  for (const Row& row : rows) {
    if (std::string reason = obstacle(row); reason.empty()) {
      runnable.push_back(&row);
    } else {
      skipped.emplace_back(&row, std::move(reason));
    }
  }
  if (portion == Portion::whole_job && runnable.empty() && !skipped.empty())
    fail("{}: {}", skipped[0].first->place, skipped[0].second);
  for (const auto& [source, reason] : skipped) {
    OrderedJson own = meta;
    own.update({{"generated_tokens", 0}, {"finish_reason", "skipped"}, {"skip_reason", reason}});
    Row row = *source;
    row.student_text.clear();
    row.meta = dump(own);
    sink(row, std::array{fmt::format("{}: {}, so it is not answered", row.place, reason)});
  }
  return runnable;
}

void generate_each(const Model& model, size_t count, int64_t batch_size,
                   const std::function<GenerationRequest(size_t)>& start,
                   const std::function<void(int64_t, Generation)>& done) {
  size_t next = 0;
  generate_batch(model, batch_size, [&] { return next < count ? std::optional(start(next++)) : std::nullopt; }, done);
}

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

/// A prompt that was recovered from the teacher's text may have it already.
bool carries_template(const Pipeline& pipeline, const Row& row) {
  const std::string closing = pipeline.chat().frame("", {.enable_thinking = true}).after_question;
  return pipeline.chat().exists() && !trim(closing).empty() && row.prompt.ends_with(trim(closing));
}

StudentInput student_input(const Pipeline& pipeline, const Row& row, const StudentOptions& options) {
  const PromptEncoder encoder(pipeline);
  const PromptFrame frame = pipeline.chat().frame(encoder.protect(row.prompt), {.enable_thinking = true});
  std::string prompt = carries_template(pipeline, row) ? row.prompt + "\n" : frame.context + frame.after_question;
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
  if (options.method.trace != Method::Trace::none)
    input.context.insert(input.context.end(), trace.begin(), trace.end());
  if (options.method.trace == Method::Trace::tail) {
    const auto first = input.context.begin() + (options.compress_prompt_kv ? 0 : input.prompt_tokens);
    input.context.erase(first, input.context.end() - std::min(options.method.mem_len, input.context.end() - first));
  }
  return input;
}

}  // namespace

void teach(const Pipeline& pipeline, std::span<const Row> problems, const TeacherOptions& options, const RowSink& sink,
           Portion portion) {
  options.generate.validate();
  const Model& model = pipeline.model();
  const AnyPress press = options.press.bound_to(model.info());
  const PromptThinking prompt = thinking_after(pipeline.chat().frame("", {.enable_thinking = true}).after_question);
  const size_t closing = pipeline.prompt_info(true).closing.size();
  std::map<const Row*, size_t> prompt_tokens;
  const auto obstacle = [&](const Row& row) -> std::string {
    // Beyond this, the pipeline refuses even to count the tokens.
    if (std::ssize(row.prompt) / 1024 > model.info()->max_positions)
      return fmt::format("the row is far beyond the model's maximum length of {} tokens", model.info()->max_positions);
    prompt_tokens[&row] = pipeline.context_tokens(row.prompt, true).size() + closing;
    return length_obstacle(model, prompt_tokens[&row]);
  };
  const std::vector<const Row*> runnable = runnable_problems(problems, obstacle, {{"role", "teacher"}}, sink, portion);

  const auto start = [&](size_t i) {
    CompressOptions cache = options.cache;
    AnswerOptions answer{options.generate};
    cache.enable_thinking = true;
    cache.session.seed = answer.generate.seed = mix(options.generate.seed, runnable[i]->index);
    return pipeline.request(pipeline.compress(runnable[i]->prompt, press, cache), "", answer);
  };
  generate_each(model, runnable.size(), options.batch_size, start, [&](int64_t i, const Generation& reply) {
    const SplitReply parts = split_reply(reply_text(pipeline.tokenizer(), reply.tokens, reply.stopped), prompt);
    const bool tagged = parts.thinking != SplitReply::Thinking::none;
    Row row = *runnable[i];
    row.think = tagged ? parts.thought : std::string(trim(parts.answer));
    row.teacher_text = tagged ? trim(parts.answer) : "";
    row.meta = dump({{"role", "teacher"},
                     {"prompt_tokens", prompt_tokens.at(runnable[i])},
                     {"think_tokens", pipeline.tokenizer().encode_continuation(row.think).size()},
                     {"generated_tokens", reply.tokens.size()},
                     {"finish_reason", reply.stopped ? "stop" : "length"},
                     {"thinking", thinking_name(parts.thinking)},
                     {"think_tags", tagged},
                     {"truncated", tagged ? parts.thinking == SplitReply::Thinking::cut_off : !reply.stopped},
                     {"kept_per_head", reply.session.stats().entries_per_head()},
                     {"cache_bytes", reply.session.stats().bytes},
                     {"batch_size", options.batch_size}});
    sink(row, reply.session.warnings());
  });
}

void study(const Pipeline& pipeline, std::span<const Row> traces, const StudentOptions& options, const RowSink& sink,
           Portion portion) {
  options.generate.validate();
  const Model& model = pipeline.model();
  const AnyPress press = options.method.press.bound_to(model.info());
  const OrderedJson role{{"role", "student"}, {"method", options.method.name}, {"mem_len", options.method.mem_len}};
  const auto obstacle = [&](const Row& row) -> std::string {
    if (const Json meta = parse_json(row.meta, row.place); was_skipped(Field(meta, row.place)))
      return "the row was too long for the teacher";
    const StudentInput input = student_input(pipeline, row, options);
    return length_obstacle(model, input.context.size() + input.closing.size());
  };
  const std::vector<const Row*> runnable = runnable_problems(traces, obstacle, role, sink, portion);

  std::map<int64_t, OrderedJson> metas;
  const auto record_cache = [](OrderedJson& meta, const Session& session) {
    meta.update({{"kept_per_head", session.stats().entries_per_head()}, {"cache_bytes", session.stats().bytes}});
  };
  const auto start = [&](size_t i) {
    StudentInput input = student_input(pipeline, *runnable[i], options);
    SessionOptions settings = options.cache.session;
    GenerateOptions generate = options.generate;
    settings.protected_tokens = options.compress_prompt_kv ? 0 : input.prompt_tokens;
    settings.seed = generate.seed = mix(options.generate.seed, runnable[i]->index);
    Session session(model.info(), press, settings);
    const PromptEncoder encoder(pipeline);
    encoder.warn_of(input.thought, session);
    if (!carries_template(pipeline, *runnable[i])) encoder.warn_of(runnable[i]->prompt, session);
    model.prefill(session, input.context, {.chunk = options.cache.prefill_chunk, .prompt = pipeline.prompt_info(true)});
    record_cache(metas[static_cast<int64_t>(i)] = std::move(input.meta), session);
    return GenerationRequest{std::move(session), std::move(input.closing), generate};
  };
  generate_each(model, runnable.size(), options.batch_size, start, [&](int64_t i, const Generation& reply) {
    OrderedJson meta = std::move(metas.extract(i).mapped());
    if (press && !press->schedule().context) record_cache(meta, reply.session);  // It compressed only later.
    meta.update(role);
    meta.update({{"generated_tokens", reply.tokens.size()},
                 {"finish_reason", reply.stopped ? "stop" : "length"},
                 {"batch_size", options.batch_size}});
    Row row = *runnable[i];
    row.student_text = trim(reply_text(pipeline.tokenizer(), reply.tokens, reply.stopped));
    row.meta = dump(meta);
    sink(row, reply.session.warnings());
  });
}

}  // namespace kvpress::detail

namespace kvpress::reasoning {

void run_teacher(const Pipeline& pipeline, std::span<const Row> problems, const TeacherOptions& options,
                 const RowSink& sink) {
  detail::teach(pipeline, problems, options, sink, detail::Portion::whole_job);
}

void run_student(const Pipeline& pipeline, std::span<const Row> traces, const StudentOptions& options,
                 const RowSink& sink) {
  detail::study(pipeline, traces, options, sink, detail::Portion::whole_job);
}

}  // namespace kvpress::reasoning
