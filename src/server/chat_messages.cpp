#include "server/chat_messages.hpp"

#include <fmt/format.h>

#include "server/request_fields.hpp"
#include "text/unicode.hpp"

namespace kvpress::server {
namespace {

using Turn = detail::PromptEncoder::Turn;

constexpr size_t most_messages = 4096;
constexpr size_t most_parts = 1024;
constexpr size_t most_tools = 512;

char digit_of(Mark mark) { return static_cast<char>('0' + static_cast<int>(mark)); }
std::string spelling_of(Mark mark) { return std::string(mark_opening) + digit_of(mark); }

std::string role_of(const Field& message) {
  const std::string& role = message["role"].text();
  if (role == "system" || role == "developer") return "system";
  if (role != "user" && role != "assistant" && role != "tool")
    message["role"].refuse("must be system, developer, user, assistant or tool");
  return role;
}

struct Content {
  std::string text;
  std::vector<size_t> breakpoints;  ///< Offsets, which rise
};

Content read_content(const Field& content) {
  if (content.is_text()) return {content.text()};
  if (content && !content.is_list()) content.refuse("must be a string or a list of parts");
  Content joined;
  for (const Field& part : at_most(content, most_parts)) {
    const std::string& type = part["type"].text();
    if (type != "text" && type != "refusal") part["type"].refuse("must be text: no other kind of part is supported");
    joined.text += part[type].text();
    if (const Field breakpoint = part["prompt_cache_breakpoint"]; breakpoint && breakpoint.json() != false)
      joined.breakpoints.push_back(joined.text.size());
  }
  return joined;
}

/// Marks lie within the white space around the text, which a template may trim. An empty text gets none, as a template
/// may ask whether there is any.
std::string with_marks(const Content& content, std::optional<Mark> before, Mark at_breakpoints,
                       std::optional<Mark> after) {
  const std::string_view text = content.text;
  size_t copied = text.size() - detail::trim_left(text).size();
  if (copied == text.size()) return content.text;
  std::string marked = std::string(text.substr(0, copied)) + (before ? spelling_of(*before) : "");
  const auto add_until = [&](size_t end, Mark mark) {
    const std::string_view piece = detail::trim_right(text.substr(copied, std::max(end, copied) - copied));
    marked.append(piece).append(spelling_of(mark));
    copied += piece.size();
  };
  for (const size_t offset : content.breakpoints) add_until(offset, at_breakpoints);
  if (after) add_until(text.size(), *after);
  return marked.append(text.substr(copied));
}

}  // namespace

std::optional<Mark> take_mark(std::string_view& text) {
  if (text.empty() || text[0] < digit_of(Mark::opening_end) || text[0] > digit_of(Mark::question_end))
    return std::nullopt;
  const auto mark = static_cast<Mark>(text[0] - '0');
  text.remove_prefix(1);
  return mark;
}

ChatMessages::ChatMessages(const Field& request, std::string_view body, const detail::PromptEncoder& encoder)
    : encoder_(encoder) {
  const std::vector<Field> messages = at_most(request["messages"], most_messages);
  if (messages.empty()) request["messages"].refuse("must have at least one message");
  bool is_opening = true;
  for (size_t i = 0; i < messages.size(); ++i) {
    const std::string role = role_of(messages[i]);
    std::optional<Mark> after = role == "system" ? Mark::system_end : Mark::message_end;
    if (i + 1 == messages.size()) {
      after = Mark::question_end;
    } else if (role == "tool" && role_of(messages[i + 1]) == "tool") {
      after.reset();  // The results of one turn's calls arrive together.
    }
    const bool ends_opening = is_opening && role != "system";
    is_opening = is_opening && !ends_opening;
    read_message(messages[i], ends_opening ? std::optional(Mark::opening_end) : std::nullopt, after);
  }
  read_tools(request, body);
}

void ChatMessages::read_message(const Field& message, std::optional<Mark> before, std::optional<Mark> after) {
  const std::string role = role_of(message);
  const Turn turn_unless_reply = role == "tool" ? Turn::tool : Turn::user;
  const Turn turn = role == "assistant" ? Turn::assistant : turn_unless_reply;
  for (const char* const name : {"function_call", "audio", "prefix", "partial"}) {
    if (message[name] && message[name].json() != false) message[name].refuse("is not supported");
  }
  const Content content = role == "assistant" && !message["content"] ? Content() : read_content(message["content"]);
  OrderedJson entry{{"role", role}, {"content", encoder_.protect(content.text, turn)}};
  for (const char* const name : {"name", "tool_call_id"}) {
    if (message[name]) entry[name] = encoder_.protect(message[name].text());
  }
  // vllm-router renames the field.
  if (const Field reasoning = message["reasoning_content"].otherwise(message["reasoning"]))
    entry["reasoning_content"] = encoder_.protect(reasoning.text());
  if (const Field calls = message["tool_calls"]; calls && !calls.json().empty())
    entry["tool_calls"] = read_tool_calls(calls);
  plain_.messages.push_back(entry);
  const Mark at_breakpoints = role == "system" ? Mark::system_breakpoint : Mark::breakpoint;
  entry["content"] = encoder_.protect(with_marks(content, before, at_breakpoints, after), turn);
  marked_.messages.push_back(std::move(entry));
}

/// Templates take the arguments as an object, where the API has them as a string.
OrderedJson ChatMessages::read_tool_calls(const Field& calls) const {
  OrderedJson all = OrderedJson::array();
  for (const Field& call : at_most(calls, most_tools)) {
    const Field arguments = call["function"]["arguments"];
    const std::string text = arguments.text_or("");
    OrderedJson parsed = OrderedJson::object();
    try {
      if (!text.empty()) parsed = detail::parse_ordered_json(text, "the string");
    } catch (const InputError& error) {
      arguments.refuse(fmt::format("must hold JSON; {}", error.what()));
    }
    all.push_back({{"id", call["id"].text_or("")},
                   {"type", "function"},
                   {"function", {{"name", call["function"]["name"].text()}, {"arguments", std::move(parsed)}}}});
  }
  return as_text(all);
}

void ChatMessages::read_tools(const Field& request, std::string_view body) {
  const Field choice = request["tool_choice"];
  if (choice && choice.json() != "auto" && choice.json() != "none")
    choice.refuse("must be auto or none: the server cannot make the model call a tool");
  if (!request["tools"]) return;
  const std::vector<Field> tools = at_most(request["tools"], most_tools);
  for (const Field& tool : tools) {
    if (tool["type"].text() != "function") tool["type"].refuse("must be function");
    if (tool["function"]["name"].text().empty()) tool["function"]["name"].refuse("is empty");
    if (tool["function"]["strict"].flag_or(false))
      tool["function"]["strict"].refuse("is not supported: the server cannot hold arguments to a schema");
  }
  if (tools.empty() || choice.text_or("auto") == "none") return;
  // Parsed again, because the model reads their keys in the client's order.
  plain_.tools = marked_.tools = as_text(detail::parse_ordered_json(body, request_source)["tools"]);
}

OrderedJson ChatMessages::as_text(const OrderedJson& value) const {
  if (value.is_string()) return encoder_.protect(value.get_ref<const std::string&>());
  if (!value.is_structured()) return value;
  OrderedJson result(value.type());
  for (const auto& entry : value.items()) {
    if (value.is_array()) {
      result.push_back(as_text(entry.value()));
    } else {
      result[encoder_.protect(entry.key())] = as_text(entry.value());
    }
  }
  return result;
}

}  // namespace kvpress::server
