#include "server/prompts.hpp"

#include <fmt/format.h>

#include "server/request_fields.hpp"

namespace kvpress::server {
namespace {

constexpr size_t most_messages = 4096;
constexpr size_t most_parts = 1024;
constexpr size_t most_tools = 512;

std::string role_of(const Field& message) {
  const std::string& role = message["role"].text();
  if (role == "system" || role == "developer") return "system";
  if (role != "user" && role != "assistant" && role != "tool")
    message["role"].refuse("must be system, developer, user, assistant or tool");
  return role;
}

std::vector<ContentPart> read_parts(const Field& content) {
  if (content && !content.is_list()) content.refuse("must be a string or a list of parts");
  std::vector<ContentPart> parts;
  for (const Field& part : at_most(content, most_parts)) {
    const std::string& type = part["type"].text();
    if (type != "text" && type != "refusal") part["type"].refuse("must be text: no other kind of part is supported");
    const Field breakpoint = part["prompt_cache_breakpoint"];
    parts.push_back({part[type].text(), breakpoint && breakpoint.json() != false});
  }
  return parts;
}

ToolCall read_call(const Field& call) {
  const Field arguments = call["function"]["arguments"];
  const std::string text = arguments.text_or("");
  try {
    if (!text.empty()) detail::parse_ordered_json(text, "the string");
  } catch (const InputError& error) {
    arguments.refuse(fmt::format("must hold JSON; {}", error.what()));
  }
  return {.name = call["function"]["name"].text(), .arguments = text, .id = call["id"].text_or("")};
}

Message read_message(const Field& field) {
  Message message{.role = role_of(field)};
  for (const char* const name : {"function_call", "audio", "prefix", "partial"}) {
    if (field[name] && field[name].json() != false) field[name].refuse("is not supported");
  }
  if (field["content"].is_text()) {
    message.content = field["content"].text();
  } else if (message.role != "assistant" || field["content"]) {
    message.parts = read_parts(field["content"]);
  }
  if (field["name"]) message.name = field["name"].text();
  if (field["tool_call_id"]) message.tool_call_id = field["tool_call_id"].text();
  // vllm-router renames the field.
  if (const Field reasoning = field["reasoning_content"].otherwise(field["reasoning"]))
    message.reasoning = reasoning.text();
  if (const Field calls = field["tool_calls"]; calls && !calls.json().empty()) {
    for (const Field& call : at_most(calls, most_tools)) message.tool_calls.push_back(read_call(call));
  }
  return message;
}

OrderedJson read_tools(const Field& request, std::string_view body) {
  const Field choice = request["tool_choice"];
  if (choice && choice.json() != "auto" && choice.json() != "none")
    choice.refuse("must be auto or none: the server cannot make the model call a tool");
  if (!request["tools"]) return nullptr;
  const std::vector<Field> tools = at_most(request["tools"], most_tools);
  for (const Field& tool : tools) {
    if (tool["type"].text() != "function") tool["type"].refuse("must be function");
    if (tool["function"]["name"].text().empty()) tool["function"]["name"].refuse("is empty");
    if (tool["function"]["strict"].flag_or(false))
      tool["function"]["strict"].refuse("is not supported: the server cannot hold arguments to a schema");
  }
  if (tools.empty() || choice.text_or("auto") == "none") return nullptr;
  // Parsed again, because the model reads their keys in the client's order.
  return detail::parse_ordered_json(body, request_source)["tools"];
}

}  // namespace

detail::Chat read_chat(const Field& request, std::string_view body, const ChatOptions& options) {
  detail::Chat chat{.options = options};
  for (const Field& message : at_most(request["messages"], most_messages))
    chat.messages.push_back(read_message(message));
  if (chat.messages.empty()) request["messages"].refuse("must have at least one message");
  chat.tools = read_tools(request, body);
  return chat;
}

void refuse_field(const Field& request, const detail::NotShown& fault) {
  using enum detail::NotShown::Part;
  const Field field = request["messages"].items()[fault.message()];
  if (fault.part() == message) field.refuse("cannot be used: the model's chat template leaves it out");
  (fault.part() == tools ? request["tools"] : field["tool_calls"])
      .refuse("cannot be used: the model's chat template does not show them");
}

}  // namespace kvpress::server
