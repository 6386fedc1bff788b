#pragma once

#include <kvpress/core/error.hpp>
#include <kvpress/text/chat_template.hpp>

#include "core/json.hpp"

namespace kvpress::detail {

/// All that a reply is asked for with.
struct Chat {
  std::vector<Message> messages;
  OrderedJson tools;  ///< Null for none
  /// The messages that start with documents, which are fed apart and whose text may be gone. No tokens stand for those.
  std::vector<size_t> with_documents;
  std::string answer_prefix;
  ChatOptions options;
};

/// The template leaves out a part of a chat, so the model would answer without having seen it.
class NotShown : public InputError {
 public:
  enum class Part { message, tool_calls, tools };

  NotShown(const std::string& text, Part part, size_t message = 0) : InputError(text), part_(part), message_(message) {}

  Part part() const { return part_; }
  size_t message() const { return message_; }

 private:
  Part part_;
  size_t message_;
};

}  // namespace kvpress::detail
