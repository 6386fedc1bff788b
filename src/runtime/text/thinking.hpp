#pragma once

#include <kvpress/text/tokenizer.hpp>

// Tells a reply's thinking from its answer. It goes by the text, since tags may be special tokens, added ones or
// several ordinary ones, and a model that has the tokens may never use them.
namespace kvpress::detail {

constexpr std::string_view think_open = "<think>";
constexpr std::string_view think_close = "</think>";

/// What a prompt's end says of thinking.
enum class PromptThinking {
  unmentioned,
  opened,  ///< The reply starts as thinking.
  closed,  ///< The reply starts as the answer.
};

/// `closing` is what follows the user's message, up to the reply.
PromptThinking thinking_after(std::string_view closing);

struct SplitReply {
  enum class Thinking { none, finished, cut_off };

  Thinking thinking = Thinking::none;
  std::string thought;  ///< Without its tags.
  std::string answer;   ///< The whole reply if there is no thinking, and nothing if that was cut off.
};

/// What a ReplySplitter makes of a whole reply.
SplitReply split_reply(std::string_view text, PromptThinking prompt);

/// The text of generated tokens, without the stop token that ends them if `stopped`. It has the think tags even where
/// they are special tokens.
std::string reply_text(const Tokenizer& tokenizer, std::span<const TokenId> tokens, bool stopped);

}  // namespace kvpress::detail
