#include <fmt/format.h>

#include "prompt/prompt_encoder.hpp"
#include "reasoning/lessons.hpp"
#include "text/thinking.hpp"
#include "text/unicode.hpp"

namespace kvpress::detail {

void teach(const Pipeline& pipeline, Lessons lessons, const reasoning::TeacherOptions& options) {
  const Model& model = pipeline.model();
  const AnyPress press = options.press.bound_to(model.info());
  const PromptThinking prompt = thinking_after(pipeline.chat().frame("", {.enable_thinking = true}).after_question);
  const int64_t closing = std::ssize(pipeline.prompt_info(true).closing);
  const PromptEncoder encoder(pipeline);

  const auto prepare = [&](Lesson& lesson) {
    lesson.meta.role = reasoning::Meta::Role::teacher;
    // Beyond this, the pipeline refuses even to count the tokens.
    if (std::ssize(lesson.row->prompt) / 1024 > model.info()->max_positions)
      return fmt::format("the row is far beyond the model's maximum length of {} tokens", model.info()->max_positions);
    lesson.meta.prompt_tokens = std::ssize(pipeline.context_tokens(lesson.row->prompt, true)) + closing;
    return length_obstacle(model, lesson.meta.prompt_tokens);
  };
  const auto start = [&](const Lesson& lesson, const GenerateOptions& generate) {
    CompressOptions cache = options.cache;
    cache.enable_thinking = true;
    cache.session.seed = generate.seed;
    if (options.keep_prompt) cache.session.protected_tokens = lesson.meta.prompt_tokens;
    return pipeline.request(pipeline.compress(lesson.row->prompt, press, cache), "", {generate});
  };
  const auto finish = [&](const Generation& reply, reasoning::Row& row) {
    const SplitReply parts = split_reply(reply_text(pipeline.tokenizer(), reply.tokens, reply.stopped), prompt);
    const bool tagged = parts.thinking != SplitReply::Thinking::none;
    row.think = tagged ? parts.thought : std::string(trim(parts.answer));
    row.teacher_text = tagged ? trim(parts.answer) : "";
    row.meta.think_tags = tagged;
    row.meta.truncated = tagged ? parts.thinking == SplitReply::Thinking::cut_off : !reply.stopped;
    row.meta.think_tokens = std::ssize(encoder.encode_continuation(encoder.protect(row.think)));
    record_cache(row.meta, reply.session);
  };
  lessons.give(model, {prepare, start, finish}, options.generate, options.batch_size);
}

}  // namespace kvpress::detail

void kvpress::reasoning::run_teacher(const Pipeline& pipeline, std::span<const Row> problems,
                                     const TeacherOptions& options, const RowSink& sink) {
  detail::teach(pipeline, detail::Lessons::of(problems, sink), options);
}
