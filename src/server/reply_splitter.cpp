#include "server/reply_splitter.hpp"

#include "server/errors.hpp"
#include "text/unicode.hpp"

namespace kvpress::server {
namespace {

std::optional<ToolCall> parse_call(std::string_view text) {
  try {
    OrderedJson call = detail::parse_ordered_json(text, "a tool call");
    if (!call.is_object() || !call["name"].is_string()) return std::nullopt;
    OrderedJson arguments = call.contains("arguments") ? call["arguments"] : call["parameters"];
    if (arguments.is_string()) arguments = detail::parse_ordered_json(arguments.get<std::string>(), "its arguments");
    if (arguments.is_null()) arguments = OrderedJson::object();
    if (!arguments.is_object()) return std::nullopt;
    return ToolCall{call["name"], detail::dump(arguments)};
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

ReplySplitter::ReplySplitter(detail::PromptThinking thinking, bool offers_tools)
    : place_(thinking == detail::PromptThinking::opened ? Place::thinking : Place::start),
      offers_tools_(offers_tools),
      skips_space_(place_ == Place::thinking) {}

void ReplySplitter::push(std::string_view text, ReplyParts& parts) {
  held_ += text;
  while (advance(parts, /*more_may_come=*/true)) {
  }
}

void ReplySplitter::finish(ReplyParts& parts) {
  while (advance(parts, /*more_may_come=*/false)) {
  }
}

void ReplySplitter::enter(Place place) {
  place_ = place;
  skips_space_ = true;
}

bool ReplySplitter::advance(ReplyParts& parts, bool more_may_come) {
  const std::string_view trimmed = detail::trim_left(held_);
  if (skips_space_) {
    skips_space_ = trimmed.empty();
    held_.erase(0, held_.size() - trimmed.size());
  }
  if (place_ == Place::call) return end_call(parts, more_may_come);
  if (place_ == Place::thinking) {
    if (!pass_until(detail::think_close, parts.reasoning, more_may_come)) return false;
    held_.erase(0, held_.find(detail::think_close) + detail::think_close.size());
    enter(Place::content);
  } else if (place_ == Place::start && trimmed.starts_with(detail::think_open)) {
    held_.erase(0, held_.size() - trimmed.size() + detail::think_open.size());
    enter(Place::thinking);
  } else if (place_ == Place::start) {
    if (more_may_come && detail::think_open.starts_with(trimmed)) return false;
    place_ = Place::content;
  } else if (!offers_tools_) {
    parts.content += std::exchange(held_, "");
    return false;
  } else {
    if (!pass_until(call_open, parts.content, more_may_come)) return false;
    before_call_ = held_.substr(0, held_.find(call_open) + call_open.size());
    held_.erase(0, before_call_.size());
    place_ = Place::call;
  }
  return true;
}

bool ReplySplitter::pass_until(std::string_view tag, std::string& out, bool more_may_come) {
  const size_t found = held_.find(tag);
  std::string_view certain = std::string_view(held_).substr(0, found);
  if (found == std::string::npos && more_may_come) certain.remove_suffix(unfinished_tag(certain, tag));
  if (found != std::string::npos || more_may_come) certain = detail::trim_right(certain);
  out += certain;
  held_.erase(0, certain.size());
  return found != std::string::npos;
}

/// A call that is not valid stays in the content. One that is may lack its closing tag at the end of the reply.
bool ReplySplitter::end_call(ReplyParts& parts, bool more_may_come) {
  const size_t found = held_.find(call_close);
  if (found == std::string::npos && more_may_come) return false;
  const size_t end = found == std::string::npos ? held_.size() : found + call_close.size();
  if (std::optional<ToolCall> call = parse_call(std::string_view(held_).substr(0, found))) {
    parts.calls.push_back(std::move(*call));
    enter(Place::content);
  } else {
    parts.content.append(before_call_).append(held_, 0, end);
    place_ = Place::content;
  }
  held_.erase(0, end);
  return true;
}

}  // namespace kvpress::server
