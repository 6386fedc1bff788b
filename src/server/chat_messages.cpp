#include "server/chat_messages.hpp"

#include <fmt/ranges.h>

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
  std::vector<std::string> parts;
  std::vector<bool> breakpoints;  ///< Whether each ends with one
  bool is_list = false;
};

Content read_content(const Field& content) {
  if (content.is_text()) return {{content.text()}, {false}};
  if (content && !content.is_list()) content.refuse("must be a string or a list of parts");
  Content list{.is_list = true};
  for (const Field& part : at_most(content, most_parts)) {
    const std::string& type = part["type"].text();
    if (type != "text" && type != "refusal") part["type"].refuse("must be text: no other kind of part is supported");
    const Field breakpoint = part["prompt_cache_breakpoint"];
    list.parts.push_back(part[type].text());
    list.breakpoints.push_back(breakpoint && breakpoint.json() != false);
  }
  return list;
}

/// Marks lie within the white space around the text, which a template may trim. An empty text gets none, as a template
/// may ask whether there is any.
void add_marks(std::vector<std::string>& parts, const std::vector<bool>& breakpoints, std::optional<Mark> before,
               Mark at_breakpoints, std::optional<Mark> after) {
  std::string* last_text = nullptr;
  const auto mark_end = [&](Mark mark) {
    if (last_text != nullptr) last_text->insert(detail::trim_right(*last_text).size(), spelling_of(mark));
  };
  for (size_t i = 0; i < parts.size(); ++i) {
    if (const size_t text_size = detail::trim_left(parts[i]).size(); text_size > 0) {
      if (last_text == nullptr && before) parts[i].insert(parts[i].size() - text_size, spelling_of(*before));
      last_text = &parts[i];
    }
    if (breakpoints[i]) mark_end(at_breakpoints);
  }
  if (after) mark_end(*after);
}

OrderedJson content_of(const std::vector<std::string>& parts, bool as_list) {
  if (!as_list || parts.empty()) return fmt::to_string(fmt::join(parts, ""));
  OrderedJson list = OrderedJson::array();
  for (const std::string& part : parts) list.push_back({{"type", "text"}, {"text", part}});
  return list;
}

}  // namespace

std::optional<Mark> take_mark(std::string_view& text) {
  if (text.empty() || text[0] < digit_of(Mark::opening_end) || text[0] > digit_of(Mark::question_end))
    return std::nullopt;
  const auto mark = static_cast<Mark>(text[0] - '0');
  text.remove_prefix(1);
  return mark;
}

ChatForm::ChatForm(const ChatTemplate& own_template, const detail::PromptEncoder& own_encoder)
    : chat(own_template), encoder(own_encoder) {
  for (const char* const role : {"system", "user", "assistant", "tool"}) {
    if (detail::takes_parts(chat, role)) roles_with_parts.insert(role);
  }
}

struct ChatMessages::Entry {
  Field field;
  std::string role;
  Content content;
  OrderedJson others;  ///< What the template gets beside those two

  /// After a blank line.
  void append(const Content& more) {
    if (!content.parts.empty()) {
      content.parts.emplace_back("\n\n");
      content.breakpoints.push_back(false);
    }
    content.parts.insert(content.parts.end(), more.parts.begin(), more.parts.end());
    content.breakpoints.insert(content.breakpoints.end(), more.breakpoints.begin(), more.breakpoints.end());
    content.is_list = false;
  }
};

ChatMessages::ChatMessages(const Field& request, std::string_view body, const ChatForm& form,
                           const ChatOptions& options)
    : form_(form) {
  std::vector<Entry> entries;
  for (const Field& message : at_most(request["messages"], most_messages)) entries.push_back(read_message(message));
  if (entries.empty()) request["messages"].refuse("must have at least one message");
  read_tools(request, body);
  write(entries);
  std::vector<size_t> dropped = plain_.dropped_by(form.chat, options);
  if (!dropped.empty()) {
    // Many templates show only one system message, at the start.
    const auto others =
        std::ranges::stable_partition(entries, [](const Entry& entry) { return entry.role == "system"; });
    for (auto system = entries.begin() + 1; system < others.begin(); ++system) entries[0].append(system->content);
    if (others.begin() != entries.begin()) entries.erase(entries.begin() + 1, others.begin());
    write(entries);
    dropped = plain_.dropped_by(form.chat, options);
  }
  if (!dropped.empty()) entries[dropped[0]].field.refuse("cannot be used: the model's chat template leaves it out");
}

ChatMessages::Entry ChatMessages::read_message(const Field& message) const {
  Entry entry{message, role_of(message), {}, OrderedJson::object()};
  for (const char* const name : {"function_call", "audio", "prefix", "partial"}) {
    if (message[name] && message[name].json() != false) message[name].refuse("is not supported");
  }
  if (entry.role != "assistant" || message["content"]) entry.content = read_content(message["content"]);
  for (const char* const name : {"name", "tool_call_id"}) {
    if (message[name]) entry.others[name] = form_.encoder.protect(message[name].text());
  }
  // vllm-router renames the field.
  if (const Field reasoning = message["reasoning_content"].otherwise(message["reasoning"]))
    entry.others["reasoning_content"] = form_.encoder.protect(reasoning.text());
  if (const Field calls = message["tool_calls"]; calls && !calls.json().empty())
    entry.others["tool_calls"] = read_tool_calls(calls);
  return entry;
}

void ChatMessages::write(const std::vector<Entry>& entries) {
  plain_.messages.clear();
  marked_.messages.clear();
  bool is_opening = true;
  for (size_t i = 0; i < entries.size(); ++i) {
    const auto& [field, role, content, others] = entries[i];
    std::vector<std::string> parts =
        form_.encoder.protect_parts(content.parts, role == "assistant" ? Turn::assistant : Turn::user);
    const bool as_list = content.is_list && form_.roles_with_parts.contains(role);
    OrderedJson message{{"role", role}, {"content", content_of(parts, as_list)}};
    message.update(others);
    plain_.messages.push_back(message);

    std::optional<Mark> after = role == "system" ? Mark::system_end : Mark::message_end;
    if (i + 1 == entries.size()) {
      after = Mark::question_end;
    } else if (role == "tool" && entries[i + 1].role == "tool") {
      after.reset();  // The results of one turn's calls arrive together.
    }
    const bool ends_opening = is_opening && role != "system";
    is_opening = is_opening && !ends_opening;
    add_marks(parts, content.breakpoints, ends_opening ? std::optional(Mark::opening_end) : std::nullopt,
              role == "system" ? Mark::system_breakpoint : Mark::breakpoint, after);
    message["content"] = content_of(parts, as_list);
    marked_.messages.push_back(std::move(message));
  }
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
  if (value.is_string()) return form_.encoder.protect(value.get_ref<const std::string&>());
  if (!value.is_structured()) return value;
  OrderedJson result(value.type());
  for (const auto& entry : value.items()) {
    if (value.is_array()) {
      result.push_back(as_text(entry.value()));
    } else {
      result[form_.encoder.protect(entry.key())] = as_text(entry.value());
    }
  }
  return result;
}

}  // namespace kvpress::server
