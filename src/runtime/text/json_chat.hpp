#pragma once

#include <kvpress/text/chat_template.hpp>

#include "core/json.hpp"

namespace kvpress::detail {

OrderedJson text_part(std::string text);
OrderedJson json_of(const Message& message);

/// A chat with all that a template may read, in the form that transformers takes.
struct JsonChat {
  OrderedJson messages = OrderedJson::array();
  OrderedJson tools;  ///< Null for none

  static JsonChat of(std::span<const Message> plain);

  std::string render(const ChatTemplate& chat, const ChatOptions& options) const;
  /// The indices of the messages whose text the template leaves out. That is no fault in one with tool calls.
  std::vector<size_t> dropped_by(const ChatTemplate& chat, const ChatOptions& options) const;
};

/// Whether the template shows all the texts if a message of this role has a list of parts as its content.
bool takes_parts(const ChatTemplate& chat, std::string_view role);

}  // namespace kvpress::detail
