#include "prompt/chat_request.hpp"

#include "core/fail.hpp"
#include "engine/context_spans.hpp"
#include "session/byte_plan.hpp"
#include "session/chat_bounds.hpp"

namespace kvpress {
namespace detail {
namespace {

/// Of the newest message, the reply in a bounded cache sees at most this many last tokens uncompressed.
constexpr int64_t exact_question_tokens = 256;

}  // namespace

void require_chat_template(const Pipeline& pipeline) {
  if (!pipeline.chat().exists())
    fail("a conversation needs a model with a chat template; --chat-template gives it one");
}

std::vector<Message> with_system_message(std::vector<Message> messages, const std::string& system) {
  if (system.empty()) return messages;
  if (!messages.empty() && messages.front().role == "system")
    fail("give the system prompt as CompressOptions::system or as a message, not both");
  messages.insert(messages.begin(), {"system", system});
  return messages;
}

CutPrompt cut_for_session(const Chat& chat, const Pipeline& pipeline, const CompressOptions& options,
                          const Session& session) {
  const PromptEncoder encoder(pipeline);
  const auto check_size = [&](size_t bytes) {
    check_text_size(pipeline, bytes, session.tokens_seen() + most_further_tokens(session));
  };
  for (const Message& message : chat.messages) check_size(message.content.size());
  CutPrompt prompt = cut_chat(chat, pipeline, encoder, check_size);
  if (prompt.question.empty()) fail("the chat template gives an empty prompt");
  for (ContextSpan& span : prompt.history) span.protect = span.protect && options.protect_system;
  return prompt;
}

bool feeds_question_as_history(const Session& session) {
  return !session.schedule().context && !session.schedule().question;
}

void bound_question(CutPrompt& prompt, const Session& session, int64_t protected_tokens,
                    const CompressOptions& options) {
  const Schedule schedule = session.schedule();
  const int64_t limit = session.options().cache_limit;
  const bool is_bounded = limit > 0 || options.prefill_chunk > 0 || schedule.closes_gaps;
  if (!is_bounded || !schedule.context || schedule.question) return;
  int64_t exact_tokens =
      limit == 0 ? exact_question_tokens : std::min(exact_question_tokens, limit / 4 / session.model()->token_bytes());
  if (const std::optional<ChatBounds> bounds = chat_bounds(session, protected_tokens))
    exact_tokens = std::min(exact_tokens, bounds->question);
  // A later turn has the whole message as one span, and no use for this one.
  prompt.move_question_to_history(exact_tokens, /*protect=*/false, /*is_stored=*/false);
}

GenerationRequest reply_request(const Pipeline& pipeline, Session session, CutPrompt prompt,
                                const CompressOptions& compress, const GenerateOptions& generate) {
  if (prompt.has_lost_cuts) session.warn(lost_cuts_warning);
  return {.session = std::move(session),
          .question = std::move(prompt.question),
          .options = generate,
          .closing_tokens = prompt.closing_tokens,
          .context = std::move(prompt.history),
          .prompt = pipeline.prompt_info(compress.enable_thinking),
          .prefill_chunk = compress.prefill_chunk != 0 ? std::optional(compress.prefill_chunk) : std::nullopt,
          .tokenizer = pipeline.tokenizer(),
          .reply = prompt.reply};
}

}  // namespace detail

GenerationRequest Pipeline::chat_request(std::vector<Message> messages, const AnyPress& press,
                                         const CompressOptions& compress, const AnswerOptions& options) const {
  if (messages.empty()) detail::fail("a chat needs at least one message");
  detail::require_chat_template(*this);
  Session session(model_.info(), press, compress.session);
  session.expect_chat();
  const detail::Chat chat{.messages = detail::with_system_message(std::move(messages), compress.system),
                          .answer_prefix = options.answer_prefix,
                          .options = {.enable_thinking = compress.enable_thinking}};
  detail::CutPrompt prompt = detail::cut_for_session(chat, *this, compress, session);
  if (detail::feeds_question_as_history(session)) prompt.move_question_to_history(0);
  detail::bound_question(prompt, session, detail::protected_token_count(prompt.history), compress);
  return detail::reply_request(*this, std::move(session), std::move(prompt), compress, options.generate);
}

}  // namespace kvpress
