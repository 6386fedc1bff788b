#pragma once

#include <set>

#include "prompt/prompt_encoder.hpp"
#include "server/errors.hpp"
#include "text/json_chat.hpp"

namespace kvpress::server {

/// A place in a chat where a span may end.
enum class Mark {
  opening_end,  ///< Before the first text that is not the system's
  system_end,
  system_breakpoint,
  message_end,
  breakpoint,
  question_end,  ///< Of the newest message
};

inline bool is_of_system(Mark mark) {
  return mark == Mark::opening_end || mark == Mark::system_end || mark == Mark::system_breakpoint;
}

/// A mark is this and a digit, and passes through a template as a part of the message. It starts with a noncharacter.
constexpr std::string_view mark_opening =
    "\xEF\xB7\x91"
    "7305918264";

/// Takes a mark's digit from the start of `text`.
std::optional<Mark> take_mark(std::string_view& text);

/// How a model's template takes messages.
struct ChatForm {
  /// Both must outlive this.
  ChatForm(const ChatTemplate& own_template, const detail::PromptEncoder& own_encoder);

  const ChatTemplate& chat;
  const detail::PromptEncoder& encoder;
  /// For these, the template joins the parts of a content itself.
  std::set<std::string> roles_with_parts;
};

/// A request's messages and tools for a chat template. No text in them can spell a control token.
class ChatMessages {
 public:
  /// `body` is the text that `request` was parsed from. System messages that the template would leave out join the
  /// first. Throws, naming the field, if it would leave out another, or if they are not valid.
  ChatMessages(const Field& request, std::string_view body, const ChatForm& form, const ChatOptions& options);

  const detail::JsonChat& plain() const { return plain_; }
  /// The same with marks in the messages' texts.
  const detail::JsonChat& marked() const { return marked_; }

 private:
  struct Entry;

  Entry read_message(const Field& message) const;
  OrderedJson read_tool_calls(const Field& calls) const;
  void read_tools(const Field& request, std::string_view body);
  OrderedJson as_text(const OrderedJson& value) const;
  /// Sets the messages of both chats.
  void write(const std::vector<Entry>& entries);

  const ChatForm& form_;
  detail::JsonChat plain_;
  detail::JsonChat marked_;
};

}  // namespace kvpress::server
