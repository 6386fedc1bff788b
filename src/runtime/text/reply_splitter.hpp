#pragma once

#include <array>
#include <kvpress/text/message.hpp>
#include <string>
#include <vector>

#include "text/thinking.hpp"

namespace kvpress::detail {

constexpr std::string_view call_open = "<tool_call>";
constexpr std::string_view call_close = "</tool_call>";
/// What a model writes to mark the parts of its own reply.
constexpr std::array<std::string_view, 4> reply_tags{think_open, think_close, call_open, call_close};

/// A stretch of a reply.
struct ReplyPiece {
  enum class Kind {
    markup,  ///< A tag, or white space beside one
    reasoning,
    content,
    call,
  };

  Kind kind;
  std::string text;
  ToolCall call;
};

/// Tells a chat reply's thinking and tool calls from its content, as the text comes. It holds back what may be the
/// start of a tag, so the result does not depend on how the text is cut. A reply without tags is content as it is.
class ReplySplitter {
 public:
  ReplySplitter(bool starts_as_thinking, bool offers_tools);

  /// What is certain now that `text` has come. All pieces together are the reply.
  std::vector<ReplyPiece> push(std::string_view text, bool more_may_come);
  /// If the reply ends here.
  SplitReply::Thinking thinking() const { return thinking_; }

 private:
  using Kind = ReplyPiece::Kind;
  enum class Place { start, thinking, content, call };

  /// Returns false once it needs more text.
  bool advance(bool more_may_come);
  /// Makes a piece of the first `size` bytes that are held.
  void give(Kind kind, size_t size);
  /// Gives the held text before `tag`, less the white space next to the tag. Returns whether it was found.
  bool give_until(std::string_view tag, Kind kind, bool more_may_come);
  bool end_call(bool more_may_come);
  void enter(Place place);

  Place place_ = Place::start;
  SplitReply::Thinking thinking_;
  bool offers_tools_;
  bool skips_space_;
  std::string held_;
  std::vector<ReplyPiece> pieces_;
};

}  // namespace kvpress::detail
