#include "text/thinking.hpp"

#include "text/unicode.hpp"

namespace kvpress::detail {
namespace {

constexpr size_t nowhere = std::string_view::npos;

struct Cut {
  std::string_view before;
  std::optional<std::string_view> after;  ///< Empty if the tag is not there.
};

Cut cut_at(std::string_view tag, std::string_view text) {
  const size_t at = text.find(tag);
  if (at == nowhere) return {text, std::nullopt};
  return {text.substr(0, at), text.substr(at + tag.size())};
}

/// A model may think again after it has begun to answer.
std::string outside_thinking(std::string_view text) {
  std::string outside;
  for (std::optional rest = text; rest;) {
    const Cut opening = cut_at(think_open, *rest);
    outside += opening.before;
    rest = opening.after ? cut_at(think_close, *opening.after).after : std::nullopt;
  }
  return outside;
}

}  // namespace

PromptThinking thinking_after(std::string_view closing) {
  const size_t open = closing.rfind(think_open);
  const size_t close = closing.rfind(think_close);
  if (open != nowhere && (close == nowhere || close < open)) return PromptThinking::opened;
  return close == nowhere ? PromptThinking::unmentioned : PromptThinking::closed;
}

SplitReply split_reply(std::string_view text, PromptThinking prompt) {
  const bool has_tag = text.find(think_open) != nowhere || text.find(think_close) != nowhere;
  if (!has_tag && prompt != PromptThinking::opened) return {.answer = std::string(text)};
  if (prompt == PromptThinking::closed && !trim_left(text).starts_with(think_open))
    return {.answer = outside_thinking(text)};

  const Cut closing = cut_at(think_close, text);
  const Cut opening = cut_at(think_open, closing.before);
  const std::string thought = std::string(opening.before).append(opening.after.value_or(""));
  return {.thinking = closing.after ? SplitReply::Thinking::finished : SplitReply::Thinking::cut_off,
          .thought = std::string(trim(thought)),
          .answer = outside_thinking(closing.after.value_or(""))};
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
