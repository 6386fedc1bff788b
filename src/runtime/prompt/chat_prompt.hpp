#pragma once

#include "prompt/prompt_encoder.hpp"
#include "session/byte_plan.hpp"

namespace kvpress::detail {

constexpr const char* no_chat_template =
    "a conversation needs a model with a chat template; --chat-template gives it one";

/// `messages` after a system message with this text, unless it is empty.
std::vector<Message> with_system_message(std::vector<Message> messages, const std::string& system);

/// A chat as tokens, cut into spans where its messages end. The messages alone decide where, so a longer chat is cut
/// at the same places.
///
/// Some messages start with documents, which are in the cache already and whose text may be gone. All offsets and
/// tokens here leave those out.
class ChatPrompt {
 public:
  /// What to feed for the reply to the last message.
  struct Turn {
    std::vector<ContextSpan> history;
    /// The end of the last message, which a press would spoil for its own reply, and the start of the reply.
    std::vector<TokenId> question;
    int64_t closing_tokens = 0;
    ReplyForm reply;
    ContextSpan question_as_history;   ///< The part of `question` that later turns see.
    std::vector<TokenId> all_history;  ///< From the chat's start to the end of that.
  };

  /// What to feed before documents that start the last message.
  struct Opening {
    std::vector<ContextSpan> history;
    std::vector<TokenId> all_history;
    std::string spaces;  ///< The template's, which go before the first document.
  };

  /// `with_documents` lists the messages that start with documents. `pipeline` must outlive this.
  ChatPrompt(const Pipeline& pipeline, std::vector<Message> messages, const std::vector<size_t>& with_documents,
             const CompressOptions& options);

  /// Throws if a message from `first_message` on is too long to be worth tokenizing, or the template leaves it out.
  void check_messages(size_t first_message, const Session& session) const;
  void warn_if_system_moves(Session& session) const;

  /// For a template that renders earlier turns otherwise than when `fed` was: where in `now`, the tokens as they are
  /// rendered here, those end.
  int64_t end_of_fed(std::span<const TokenId> fed, size_t first_message, std::span<const TokenId> now) const;

  // The first `fed_tokens` are in the cache, and with them all messages before `first_message`.
  Turn turn(int64_t fed_tokens, size_t first_message, const Session& session, std::string_view answer_prefix) const;
  Opening opening(int64_t fed_tokens, size_t first_message, const Session& session) const;

 private:
  std::string render(std::span<const Message> messages, bool opens_reply) const;
  std::vector<TokenId> encode(std::string_view text) const;
  Message as_stand_in(const Message& message) const;
  int64_t span_end(size_t message, std::span<const TokenId> whole) const;
  /// The spans of the messages before the last one.
  std::vector<ContextSpan> earlier_spans(std::span<const TokenId> whole, int64_t& fed_tokens, size_t first_message,
                                         int64_t exact_tokens) const;

  const Pipeline& pipeline_;
  PromptEncoder encoder_;
  std::vector<Message> messages_;  ///< As given
  std::vector<Message> marked_;    ///< As rendered
  std::string marker_;             ///< Stands for documents.
  bool enable_thinking_;
  bool protect_system_;
};

}  // namespace kvpress::detail
