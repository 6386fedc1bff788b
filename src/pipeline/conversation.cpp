#include <kvpress/pipeline/conversation.hpp>

#include "core/fail.hpp"

namespace kvpress {

Conversation::Conversation(Pipeline pipeline, const AnyPress& press, CompressOptions options,
                           std::vector<Message> opening)
    : pipeline_(std::move(pipeline)),
      press_(press.bound_to(pipeline_.model().info())),
      options_(std::move(options)),
      messages_(std::move(opening)),
      session_(pipeline_.model().info(), press_, options_.session),
      fed_("") {
  if (!pipeline_.chat().exists()) detail::fail("a conversation needs a model with a chat template");
  if (press_ && (press_->needs().every_token || press_->schedule().whole_context || press_->schedule().question)) {
    detail::fail("{} compresses a whole context once, so it cannot follow a conversation", press_.spec());
  }
}

void Conversation::feed_history(const std::string& history) {
  // Some templates rewrite earlier turns, and then the cache has to start again.
  if (!fed_ || !history.starts_with(*fed_)) {
    session_ = Session(pipeline_.model().info(), press_, options_.session);
    fed_ = "";
  }
  const std::vector<TokenId> tokens = pipeline_.tokenizer().encode(history.substr(fed_->size()));
  fed_.reset();
  if (session_.tokens_seen() > 0 && !tokens.empty() && press_ && press_->schedule().decoding) {
    // A decoding press counts steps. The last reply's ran on a fork, so they are taken again before the user's.
    const int64_t reply = std::min(reply_tokens_, std::ssize(tokens) - 1);
    for (int64_t i = 0; i < reply; ++i)
      pipeline_.model().forward(session_, {&tokens[i], 1}, Phase::generated, Logits::none);
    pipeline_.model().forward(session_, std::span(tokens).subspan(reply), Phase::question, Logits::none);
  } else {
    pipeline_.model().prefill(session_, tokens, {.chunk = options_.prefill_chunk, .progress = options_.progress});
  }
  fed_ = history;
}

Answer Conversation::say(std::string_view text, const AnswerOptions& options) {
  options.generate.validate();
  std::vector<Message> messages = messages_;
  messages.push_back({"user", std::string(text)});
  const std::string prompt = pipeline_.chat().render(messages, {true, options_.enable_thinking});
  const std::string history = pipeline_.chat().render(messages, {false, options_.enable_thinking});
  size_t shared = std::ranges::mismatch(prompt, history).in1 - prompt.begin();
  // The answer needs something to continue from, and both parts must be whole characters.
  while (shared > 0 && (shared == prompt.size() || (prompt[shared] & 0xC0) == 0x80)) --shared;
  feed_history(prompt.substr(0, shared));

  Answer answer = pipeline_.complete(
      {session_.fork(), pipeline_.tokenizer().encode(prompt.substr(shared) + options.answer_prefix), options.generate},
      options.on_text);
  messages.push_back({"assistant", options.answer_prefix + answer.text});
  messages_ = std::move(messages);
  reply_tokens_ = answer.session.tokens_seen() + 1 - session_.tokens_seen();
  return answer;
}

}  // namespace kvpress
