#pragma once

#include <kvpress/text/chat_template.hpp>

#include "core/json.hpp"

namespace kvpress::detail {

/// A chat with all that a template may read, in the form that transformers takes.
struct JsonChat {
  OrderedJson messages = OrderedJson::array();
  OrderedJson tools;  ///< Null for none

  std::string render(const ChatTemplate& chat, const ChatOptions& options) const;
};

}  // namespace kvpress::detail
