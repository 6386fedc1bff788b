#pragma once

#include "prompt/chat_pieces.hpp"

namespace kvpress::detail {

/// A prompt as tokens, cut into spans. The prompt alone decides where, so one that goes on from another has its spans.
struct CutPrompt {
  struct Cut {
    Mark mark;
    int64_t tokens_before;
  };

  std::vector<ContextSpan> history;
  /// The newest message after its last breakpoint, which a press would spoil for its own reply, and the reply's start.
  std::vector<TokenId> question;
  int64_t closing_tokens = 0;  ///< The template's and the answer prefix's, at the end of `question`
  ReplyForm reply;
  bool has_lost_cuts = false;  ///< Some messages share a span, as their ends were not found.
  std::vector<Cut> cuts;
  std::string spaces_before_documents;  ///< The template's, before the last ones. They belong to the first word.

  std::vector<TokenId> tokens() const;
  /// Leaves out the first `count` tokens, which have been fed, but not the last.
  void skip(int64_t count);
  /// Makes a span of the newest message, but for its last `exact_tokens`.
  void move_question_to_history(int64_t exact_tokens, bool protect = false, bool is_stored = true);
};

constexpr const char* lost_cuts_warning =
    "the chat template hides where some messages end, so less is compressed and shared";

/// The one place where chats become spans: one for the opening, which is protected, one for each message, and one up to
/// each breakpoint. The time is linear in the chat's length.
CutPrompt cut_chat(const Chat& chat, const Pipeline& pipeline, const PromptEncoder& encoder,
                   const SizeCheck& check_size);

}  // namespace kvpress::detail
