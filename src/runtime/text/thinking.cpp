#include "text/thinking.hpp"

#include "text/reply_splitter.hpp"
#include "text/unicode.hpp"

namespace kvpress::detail {
namespace {

constexpr size_t nowhere = std::string_view::npos;

/// A model may think again after it has begun to answer. That is neither its thought nor its answer.
std::string without_second_thoughts(std::string_view text) {
  std::string outside;
  for (size_t open = 0; (open = text.find(think_open)) != nowhere;) {
    outside += text.substr(0, open);
    const size_t close = text.find(think_close, open);
    text = close == nowhere ? "" : text.substr(close + think_close.size());
  }
  return outside.append(text);
}

}  // namespace

PromptThinking thinking_after(std::string_view closing) {
  const size_t open = closing.rfind(think_open);
  const size_t close = closing.rfind(think_close);
  if (open != nowhere && (close == nowhere || close < open)) return PromptThinking::opened;
  return close == nowhere ? PromptThinking::unmentioned : PromptThinking::closed;
}

SplitReply split_reply(std::string_view text, PromptThinking prompt) {
  // Unlike a stream, a whole reply shows whether it has thought without saying so first.
  const bool has_tag = contains(text, think_open) || contains(text, think_close);
  ReplySplitter splitter(prompt == PromptThinking::opened || (prompt == PromptThinking::unmentioned && has_tag),
                         /*offers_tools=*/false);
  SplitReply parts;
  for (const ReplyPiece& piece : splitter.push(text, /*more_may_come=*/false)) {
    if (piece.kind == ReplyPiece::Kind::reasoning) parts.thought += piece.text;
    if (piece.kind == ReplyPiece::Kind::content) parts.answer += piece.text;
  }
  return {.thinking = splitter.thinking(),
          .thought = std::string(trim(parts.thought)),
          .answer = without_second_thoughts(parts.answer)};
}

std::string reply_text(const Tokenizer& tokenizer, std::span<const TokenId> tokens, bool stopped) {
  if (stopped) tokens = tokens.first(tokens.size() - 1);
  const std::optional<TokenId> open = tokenizer.find(think_open);
  const std::optional<TokenId> close = tokenizer.find(think_close);
  std::string text;
  auto piece = tokens.begin();
  for (auto token = tokens.begin(); token != tokens.end(); ++token) {
    const bool is_hidden_tag = (*token == open || *token == close) && tokenizer.decode({token, 1}).empty();
    if (!is_hidden_tag) continue;
    text.append(tokenizer.decode({piece, token})).append(*token == open ? think_open : think_close);
    piece = token + 1;
  }
  return text + tokenizer.decode({piece, tokens.end()});
}

}  // namespace kvpress::detail
