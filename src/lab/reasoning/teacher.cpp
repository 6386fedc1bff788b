#include "core/hash.hpp"
#include "prompt/prompt_encoder.hpp"
#include "reasoning/roles.hpp"
#include "text/thinking.hpp"
#include "text/unicode.hpp"

namespace kvpress::detail {
namespace {

using reasoning::Row;
using reasoning::TeacherOptions;

const char* thinking_name(SplitReply::Thinking thinking) {
  if (thinking == SplitReply::Thinking::none) return "none";
  return thinking == SplitReply::Thinking::finished ? "finished" : "cut_off";
}

}  // namespace

void teach(const Pipeline& pipeline, std::span<const Lesson> lessons, const TeacherOptions& options,
           const LessonSink& sink, Portion portion) {
  options.generate.validate();
  const Model& model = pipeline.model();
  const AnyPress press = options.press.bound_to(model.info());
  const PromptThinking prompt = thinking_after(pipeline.chat().frame("", {.enable_thinking = true}).after_question);
  const size_t closing = pipeline.prompt_info(true).closing.size();
  const PromptEncoder encoder(pipeline);
  std::map<const Row*, size_t> prompt_tokens;
  const auto obstacle = [&](const Lesson& lesson) -> std::string {
    const Row& row = *lesson.row;
    // Beyond this, the pipeline refuses even to count the tokens.
    if (std::ssize(row.prompt) / 1024 > model.info()->max_positions)
      return fmt::format("the row is far beyond the model's maximum length of {} tokens", model.info()->max_positions);
    prompt_tokens[&row] = pipeline.context_tokens(row.prompt, true).size() + closing;
    return length_obstacle(model, prompt_tokens[&row]);
  };
  const OrderedJson role{{"role", "teacher"}};
  const std::vector<Lesson> runnable = runnable_lessons(lessons, obstacle, {&role, 1}, sink, portion);

  const auto start = [&](size_t i) {
    CompressOptions cache = options.cache;
    AnswerOptions answer{options.generate};
    cache.enable_thinking = true;
    if (options.keep_prompt) cache.session.protected_tokens = static_cast<int64_t>(prompt_tokens.at(runnable[i].row));
    cache.session.seed = answer.generate.seed = mix(options.generate.seed, runnable[i].row->index);
    return pipeline.request(pipeline.compress(runnable[i].row->prompt, press, cache), "", answer);
  };
  generate_each(model, runnable.size(), options.batch_size, start, [&](int64_t i, const Generation& reply) {
    const SplitReply parts = split_reply(reply_text(pipeline.tokenizer(), reply.tokens, reply.stopped), prompt);
    const bool tagged = parts.thinking != SplitReply::Thinking::none;
    Row row = *runnable[i].row;
    row.think = tagged ? parts.thought : std::string(trim(parts.answer));
    row.teacher_text = tagged ? trim(parts.answer) : "";
    row.meta = dump({{"role", "teacher"},
                     {"prompt_tokens", prompt_tokens.at(runnable[i].row)},
                     {"think_tokens", encoder.encode_continuation(encoder.protect(row.think)).size()},
                     {"generated_tokens", reply.tokens.size()},
                     {"finish_reason", reply.stopped ? "stop" : "length"},
                     {"thinking", thinking_name(parts.thinking)},
                     {"think_tags", tagged},
                     {"truncated", tagged ? parts.thinking == SplitReply::Thinking::cut_off : !reply.stopped},
                     {"kept_per_head", reply.session.stats().entries_per_head()},
                     {"cache_bytes", reply.session.stats().bytes},
                     {"batch_size", options.batch_size}});
    sink(0, row, reply.session.warnings());
  });
}

}  // namespace kvpress::detail

void kvpress::reasoning::run_teacher(const Pipeline& pipeline, std::span<const Row> problems,
                                     const TeacherOptions& options, const RowSink& sink) {
  const auto pass_on = [&](size_t /*method*/, const Row& row, auto warnings) { sink(row, warnings); };
  detail::teach(pipeline, detail::all_lessons(problems), options, pass_on, detail::Portion::whole_job);
}
