#pragma once

#include <optional>
#include <string>
#include <vector>

namespace kvpress {

struct ContentPart {
  std::string text;
  /// A span ends here. So a document can be compressed, and shared between chats, apart from the question after it.
  bool breakpoint = false;

  bool operator==(const ContentPart&) const = default;
};

struct ToolCall {
  std::string name;
  std::string arguments;  ///< A JSON object
  std::string id = {};

  bool operator==(const ToolCall&) const = default;
};

/// One turn of a chat, as in OpenAI's API. A tool's result is a message with the role "tool".
struct Message {
  std::string role;
  std::string content;
  std::vector<ContentPart> parts = {};  ///< In place of `content`
  std::vector<ToolCall> tool_calls = {};
  std::optional<std::string> tool_call_id = {};  ///< Of the call that a result answers
  std::optional<std::string> name = {};
  std::optional<std::string> reasoning = {};

  bool operator==(const Message&) const = default;
};

}  // namespace kvpress
