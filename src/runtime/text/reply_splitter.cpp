#include "text/reply_splitter.hpp"

#include "core/json.hpp"
#include "text/unicode.hpp"

namespace kvpress::detail {
namespace {

std::optional<ToolCall> parse_call(std::string_view text) {
  try {
    OrderedJson call = parse_ordered_json(text, "a tool call");
    if (!call.is_object() || !call["name"].is_string()) return std::nullopt;
    const char* const key = call.contains("arguments") ? "arguments" : "parameters";
    std::string written(trim(member_as_written(text, key)));
    OrderedJson arguments = call[key];
    if (arguments.is_string()) {
      written = arguments;
      arguments = parse_ordered_json(written, "its arguments");
    }
    if (!arguments.is_object() && !arguments.is_null()) return std::nullopt;
    return ToolCall{call["name"], arguments.is_null() ? "{}" : written};
  } catch (const InputError&) {
    return std::nullopt;
  }
}

/// How much of the end of `text` could be the start of `tag`.
size_t unfinished_tag(std::string_view text, std::string_view tag) {
  size_t size = std::min(text.size(), tag.size() - 1);
  while (!text.ends_with(tag.substr(0, size))) --size;
  return size;
}

}  // namespace

ReplySplitter::ReplySplitter(bool starts_as_thinking, bool offers_tools)
    : thinking_(starts_as_thinking ? SplitReply::Thinking::cut_off : SplitReply::Thinking::none),
      offers_tools_(offers_tools),
      skips_space_(starts_as_thinking) {}

std::vector<ReplyPiece> ReplySplitter::push(std::string_view text, bool more_may_come) {
  held_ += text;
  while (advance(more_may_come)) {
  }
  return std::exchange(pieces_, {});
}

void ReplySplitter::enter(Place place) {
  place_ = place;
  skips_space_ = true;
  if (place == Place::thinking) thinking_ = SplitReply::Thinking::cut_off;
}

void ReplySplitter::give(Kind kind, size_t size) {
  if (size > 0) pieces_.push_back({kind, held_.substr(0, size)});
  held_.erase(0, size);
}

bool ReplySplitter::advance(bool more_may_come) {
  if (skips_space_) {
    give(Kind::markup, held_.size() - trim_left(held_).size());
    skips_space_ = held_.empty();
  }
  if (place_ == Place::call) return end_call(more_may_come);
  if (place_ == Place::thinking) {
    if (!give_until(think_close, Kind::reasoning, more_may_come)) return false;
    give(Kind::markup, held_.find(think_close) + think_close.size());
    thinking_ = SplitReply::Thinking::finished;
    enter(Place::content);
  } else if (place_ == Place::start && trim_left(held_).starts_with(think_open)) {
    give(Kind::markup, held_.find(think_open) + think_open.size());
    enter(Place::thinking);
  } else if (place_ == Place::start) {
    if (more_may_come && think_open.starts_with(trim_left(held_))) return false;
    place_ = thinking_ == SplitReply::Thinking::cut_off ? Place::thinking : Place::content;
  } else if (!offers_tools_) {
    give(Kind::content, held_.size());
    return false;
  } else {
    if (!give_until(call_open, Kind::content, more_may_come)) return false;
    place_ = Place::call;
  }
  return true;
}

bool ReplySplitter::give_until(std::string_view tag, Kind kind, bool more_may_come) {
  const size_t found = held_.find(tag);
  std::string_view certain = std::string_view(held_).substr(0, found);
  if (found == std::string::npos && more_may_come) certain.remove_suffix(unfinished_tag(certain, tag));
  if (found != std::string::npos || more_may_come) certain = trim_right(certain);
  give(kind, certain.size());
  return found != std::string::npos;
}

/// A call that is not valid stays in the content. One that is may lack its closing tag at the end of the reply.
bool ReplySplitter::end_call(bool more_may_come) {
  const size_t start = held_.find(call_open) + call_open.size();
  const size_t found = held_.find(call_close);
  if (found == std::string::npos && more_may_come) return false;
  const size_t end = found == std::string::npos ? held_.size() : found + call_close.size();
  if (std::optional<ToolCall> call = parse_call(std::string_view(held_).substr(0, found).substr(start))) {
    give(Kind::call, end);
    pieces_.back().call = std::move(*call);
    enter(Place::content);
  } else {
    give(Kind::content, end);
    place_ = Place::content;
  }
  return true;
}

}  // namespace kvpress::detail
