#pragma once

#include <kvpress/pipeline/pipeline.hpp>

namespace kvpress {

/// A chat over many turns whose history is compressed as it grows. Each turn feeds only what is new.
class Conversation {
 public:
  /// `opening` may hold a system message. A press that needs the whole context at once is refused.
  Conversation(Pipeline pipeline, const AnyPress& press, CompressOptions options = {},
               std::vector<Message> opening = {});

  /// If this throws, the messages stay as they were.
  Answer say(std::string_view text, const AnswerOptions& options = {});

  const std::vector<Message>& messages() const { return messages_; }
  /// The history up to the user's last message.
  const Session& session() const { return session_; }

 private:
  void feed_history(std::span<const TokenId> history);

  Pipeline pipeline_;
  AnyPress press_;
  CompressOptions options_;
  std::vector<Message> messages_;
  Session session_;
  std::optional<std::vector<TokenId>> fed_;  ///< The tokens in the session; empty after a failure.
  int64_t reply_tokens_ = 0;
};

}  // namespace kvpress
