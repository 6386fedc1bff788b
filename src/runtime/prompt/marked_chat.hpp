#pragma once

#include "prompt/chat.hpp"
#include "prompt/prompt_encoder.hpp"
#include "text/json_chat.hpp"

namespace kvpress::detail {

/// A place in a message where a span may end. It passes through a template as a part of the message's text.
struct Mark {
  enum class Kind {
    opening_end,  ///< Before the first text that is not the system's
    system_end,
    system_breakpoint,
    documents,  ///< After their stand-in
    message_end,
    breakpoint,
    question_end,  ///< Of the newest message
  };

  Kind kind;
  size_t message;

  bool is_of_system() const { return kind <= Kind::system_breakpoint; }
  std::string spelling(std::string_view opening) const;
  /// Takes what follows MarkedChat::mark_opening from the start of `text`.
  static std::optional<Mark> take(std::string_view& text);
};

/// A noncharacter (U+FFFF) that a template sees in place of documents.
constexpr std::string_view documents_stand_in = "\xEF\xBF\xBF";

/// A chat as its template takes it, with marks and without. `encoder` has protected all its texts.
struct MarkedChat {
  JsonChat plain;
  JsonChat marked;
  std::string mark_opening;  ///< A noncharacter and random digits, so that no text can forge a mark
};

/// System messages that the template would leave out join the first. Throws NotShown if it would leave out another.
MarkedChat mark_chat(const Chat& chat, const ChatTemplate& form, const PromptEncoder& encoder);

}  // namespace kvpress::detail
