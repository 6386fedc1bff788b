#include <kvpress/pipeline/conversation.hpp>

#include "core/fail.hpp"
#include "pipeline/prompt_encoder.hpp"

namespace kvpress {

Conversation::Conversation(Pipeline pipeline, const AnyPress& press, CompressOptions options,
                           std::vector<Message> opening)
    : pipeline_(std::move(pipeline)),
      press_(press.bound_to(pipeline_.model().info())),
      options_(std::move(options)),
      messages_(std::move(opening)),
      session_(pipeline_.model().info(), press_, options_.session),
      fed_(std::in_place) {
  if (!pipeline_.chat().exists()) detail::fail("a conversation needs a model with a chat template");
  if (press_ && (press_->needs().every_token || press_->schedule().whole_context || press_->schedule().question)) {
    detail::fail("{} compresses a whole context once, so it cannot follow a conversation", press_.spec());
  }
}

void Conversation::feed_history(std::span<const TokenId> history) {
  // Some templates rewrite earlier turns, and then the cache has to start again.
  if (!fed_ || std::ranges::mismatch(*fed_, history).in1 != fed_->end()) {
    session_ = Session(pipeline_.model().info(), press_, options_.session);
    fed_.emplace();
  }
  const std::span<const TokenId> tokens = history.subspan(fed_->size());
  fed_.reset();
  if (session_.tokens_seen() > 0 && !tokens.empty() && press_ && press_->schedule().decoding) {
    // A decoding press counts steps. The last reply's ran on a fork, so they are taken again before the user's.
    const int64_t reply = std::min(reply_tokens_, std::ssize(tokens) - 1);
    for (int64_t i = 0; i < reply; ++i)
      pipeline_.model().forward(session_, {&tokens[i], 1}, Phase::generated, Logits::none);
    pipeline_.model().forward(session_, tokens.subspan(reply), Phase::question, Logits::none);
  } else {
    pipeline_.model().prefill(session_, tokens, {.chunk = options_.prefill_chunk, .progress = options_.progress});
  }
  fed_.emplace(history.begin(), history.end());
}

Answer Conversation::say(std::string_view text, const AnswerOptions& options) {
  options.generate.validate();
  std::vector<Message> messages = messages_;
  messages.push_back({"user", std::string(text)});
  const detail::PromptEncoder encoder(pipeline_);
  const std::vector<TokenId> prompt = encoder.chat(messages, {true, options_.enable_thinking}, options.answer_prefix);
  const std::vector<TokenId> history = encoder.chat(messages, {false, options_.enable_thinking});
  if (prompt.empty()) detail::fail("the chat template gives an empty prompt");
  if (std::ssize(prompt) > pipeline_.model().info()->max_positions) {
    detail::fail("the conversation has {} tokens, but the model's maximum length is {}", prompt.size(),
                 pipeline_.model().info()->max_positions);
  }
  // The answer needs at least one token to continue from.
  const auto split = std::min(std::ranges::mismatch(prompt, history).in1, prompt.end() - 1);
  feed_history({prompt.begin(), split});
  for (const Message& message : messages) {
    if (message.role != "assistant") encoder.warn_of(message.content, session_);
  }

  Answer answer = pipeline_.complete({session_.fork(), {split, prompt.end()}, options.generate}, options.on_text);
  messages.push_back({"assistant", options.answer_prefix + answer.text});
  messages_ = std::move(messages);
  reply_tokens_ = answer.session.tokens_seen() + 1 - session_.tokens_seen();
  return answer;
}

}  // namespace kvpress
