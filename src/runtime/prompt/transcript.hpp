#pragma once

#include "prompt/chat_request.hpp"

namespace kvpress::detail {

/// The messages of a Conversation, and how much of them its session has been fed.
///
/// So that a turn costs the same however many came before, the template sees only the first messages and the last. That
/// is tried for each message that is to be hidden, and not done if it would change a token of the others.
class Transcript {
 public:
  /// What a turn or some documents need fed, and what is then fed in all.
  struct Next {
    CutPrompt prompt;
    bool starts_over = false;  ///< The session must be emptied first, as the template has rewritten earlier turns.
    bool follows_reply = false;
    bool follows_documents = false;
    std::vector<TokenId> fed;
  };

  /// What cutting depends on.
  struct Setting {
    const Pipeline& pipeline;
    const CompressOptions& options;
    const Session& session;
  };

  explicit Transcript(std::vector<Message> opening) : messages_(std::move(opening)) {}
  /// For a session that holds `context`.
  Transcript(const Context& context, const Setting& setting);
  /// From what json() gave.
  explicit Transcript(const Field& saved);
  OrderedJson json(const Setting& setting) const;

  const std::vector<Message>& messages() const { return messages_; }

  /// For the reply to the user's `text`.
  Next next_turn(std::string_view text, std::string_view answer_prefix, const Setting& setting) const;
  /// For documents at the start of the user's next message. They follow the history of the result's prompt.
  Next next_documents(const Setting& setting) const;

  // Once that has been fed.
  void add_turn(Next next, std::string_view text, std::string reply, const Setting& setting);
  void add_documents(Next next);

 private:
  bool awaits_message() const { return !with_documents_.empty() && with_documents_.back() == messages_.size(); }
  /// The first `count` messages but for the `hidden` ones, and then `newest`.
  Chat chat_of(size_t count, size_t hidden, const std::optional<std::string>& newest, const Setting& setting) const;
  Next next(const std::string& text, std::string_view answer_prefix, bool adds_documents, const Setting& setting) const;
  /// The tokens that are fed, as they are rendered now.
  std::vector<TokenId> render_fed(size_t hidden, const Setting& setting) const;
  int64_t end_of_fed(const CutPrompt& prompt) const;
  void hide_older_messages(const Setting& setting);

  std::vector<Message> messages_;
  std::vector<size_t> with_documents_;  ///< The messages that start with some. The last may be yet to come.
  size_t fed_messages_ = 0;
  size_t hidden_ = 0;         ///< So many messages after the first few
  std::vector<TokenId> fed_;  ///< The tokens in the session, but for those of documents and hidden messages
};

}  // namespace kvpress::detail
