#include "text/json_chat.hpp"

#include <fmt/format.h>

#include <charconv>

#include "core/fail.hpp"
#include "text/unicode.hpp"

namespace kvpress::detail {
namespace {

/// Digits pass unchanged through whatever a template does to a text.
constexpr std::string_view probe_opening = "4096813572";

std::string probe_text(size_t number) { return fmt::format("{}{}.", probe_opening, number); }

/// Which of the first `count` probes `text` has.
std::vector<bool> probes_in(std::string_view text, size_t count) {
  std::vector<bool> found(count);
  for (size_t at = 0; (at = text.find(probe_opening)) != text.npos;) {
    text.remove_prefix(at + probe_opening.size());
    size_t number = count;
    std::from_chars(text.data(), text.data() + text.size(), number);
    if (number < count) found[number] = true;
  }
  return found;
}

bool has_text(const OrderedJson& content) {
  if (content.is_string()) return !trim(content.get_ref<const std::string&>()).empty();
  return std::ranges::any_of(content, [](const OrderedJson& part) { return has_text(part["text"]); });
}

}  // namespace

OrderedJson text_part(std::string text) { return {{"type", "text"}, {"text", std::move(text)}}; }

OrderedJson json_of(const Message& message) {
  OrderedJson json{{"role", message.role}, {"content", message.content}};
  if (!message.parts.empty()) {
    if (!message.content.empty()) fail("a message may have a content or parts, but not both");
    json["content"] = OrderedJson::array();
    for (const ContentPart& part : message.parts) json["content"].push_back(text_part(part.text));
  }
  if (message.name) json["name"] = *message.name;
  if (message.tool_call_id) json["tool_call_id"] = *message.tool_call_id;
  if (message.reasoning) json["reasoning_content"] = *message.reasoning;
  for (const auto& [name, arguments, id] : message.tool_calls) {
    // Templates take the arguments as an object.
    OrderedJson parsed =
        arguments.empty() ? OrderedJson::object() : parse_ordered_json(arguments, "a tool call's arguments");
    json["tool_calls"].push_back(
        {{"id", id}, {"type", "function"}, {"function", {{"name", name}, {"arguments", std::move(parsed)}}}});
  }
  return json;
}

JsonChat JsonChat::of(std::span<const Message> plain) {
  JsonChat chat;
  for (const Message& message : plain) chat.messages.push_back(json_of(message));
  return chat;
}

std::vector<size_t> JsonChat::dropped_by(const ChatTemplate& chat, const ChatOptions& options) const {
  JsonChat probed = *this;
  std::vector<size_t> dropped;
  for (size_t i = 0; i < messages.size(); ++i) {
    OrderedJson& content = probed.messages[i]["content"];
    if (!has_text(content) || messages[i].contains("tool_calls")) continue;
    // At the end, since a template may rightly cut a reply's thinking from its start.
    (content.is_string() ? content : content.back()["text"]).get_ref<std::string&>() += probe_text(i);
    dropped.push_back(i);
  }
  const std::vector<bool> shown = probes_in(probed.render(chat, options), messages.size());
  std::erase_if(dropped, [&](size_t i) { return shown[i]; });
  return dropped;
}

bool takes_parts(const ChatTemplate& chat, std::string_view role) {
  const OrderedJson call{
      {"id", "a1b2c3d4e"}, {"type", "function"}, {"function", {{"name", "f"}, {"arguments", OrderedJson::object()}}}};
  const OrderedJson question{{"role", "user"}, {"content", "?"}};
  JsonChat probed;
  if (role == "assistant" || role == "tool") probed.messages.push_back(question);
  if (role == "tool")
    probed.messages.push_back({{"role", "assistant"}, {"content", ""}, {"tool_calls", OrderedJson::array({call})}});
  probed.messages.push_back({{"role", role},
                             {"content", OrderedJson::array({text_part(probe_text(0)), text_part(probe_text(1))})},
                             {"tool_call_id", call["id"]}});
  if (role == "system" || role == "assistant") probed.messages.push_back(question);
  try {
    const std::string text = probed.render(chat, {});
    // A template that knows only strings may print the list itself.
    const bool prints_list = contains(text, "'text'") || contains(text, "\"text\"");
    return probes_in(text, 2) == std::vector{true, true} && !prints_list;
  } catch (const InputError&) {
    return false;
  }
}

}  // namespace kvpress::detail
