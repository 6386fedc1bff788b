#pragma once

#include <string>
#include <vector>

#include "text/thinking.hpp"

namespace kvpress::server {

constexpr std::string_view call_open = "<tool_call>";
constexpr std::string_view call_close = "</tool_call>";

struct ToolCall {
  std::string name;
  std::string arguments;  ///< A JSON object
};

/// Some of a reply, by what it is.
struct ReplyParts {
  std::string reasoning;
  std::string content;
  std::vector<ToolCall> calls;
};

/// Tells a chat reply's thinking and tool calls from its content, as the text comes. It holds back what may be the
/// start of a tag, so the result does not depend on how the text is cut. A reply without tags is content as it is.
class ReplySplitter {
 public:
  ReplySplitter(detail::PromptThinking thinking, bool offers_tools);

  /// Both add what is now certain to `parts`.
  void push(std::string_view text, ReplyParts& parts);
  void finish(ReplyParts& parts);

 private:
  enum class Place { start, thinking, content, call };

  /// Returns false once it needs more text.
  bool advance(ReplyParts& parts, bool more_may_come);
  /// Moves the held text before `tag` to `out`, less the white space next to the tag. Returns whether it was found.
  bool pass_until(std::string_view tag, std::string& out, bool more_may_come);
  bool end_call(ReplyParts& parts, bool more_may_come);
  void enter(Place place);

  Place place_;
  bool offers_tools_;
  bool skips_space_;
  std::string held_;
  std::string before_call_;  ///< The white space and the tag, in case it turns out to be no call
};

}  // namespace kvpress::server
