#include "prompt/marked_chat.hpp"

#include <fmt/ranges.h>

#include <charconv>
#include <map>
#include <random>

#include "text/unicode.hpp"

namespace kvpress::detail {
namespace {

/// A message on its way to the template.
struct Entry {
  size_t index;  ///< Among the chat's
  std::string role;
  std::vector<ContentPart> parts;
  bool is_list;  ///< The template joins the parts itself.
  bool has_documents;
  OrderedJson json;  ///< With all but the content in place
};

OrderedJson protected_json(const OrderedJson& value, const PromptEncoder& encoder) {
  if (value.is_string()) return encoder.protect(value.get_ref<const std::string&>());
  if (!value.is_structured()) return value;
  OrderedJson result(value.type());
  for (const auto& entry : value.items()) {
    if (value.is_array()) {
      result.push_back(protected_json(entry.value(), encoder));
    } else {
      result[encoder.protect(entry.key())] = protected_json(entry.value(), encoder);
    }
  }
  return result;
}

std::vector<Entry> entries_of(const Chat& chat, const ChatTemplate& form, const PromptEncoder& encoder) {
  std::map<std::string, bool> role_takes_parts;
  std::vector<Entry> entries;
  for (const Message& message : chat.messages) {
    const bool has_parts = !message.parts.empty();
    if (has_parts && !role_takes_parts.contains(message.role))
      role_takes_parts[message.role] = takes_parts(form, message.role);
    OrderedJson json = json_of(message);
    json["content"] = nullptr;
    for (const auto& field : json.items()) {
      if (field.key() != "role") field.value() = protected_json(field.value(), encoder);
    }
    entries.push_back({.index = entries.size(),
                       .role = message.role,
                       .parts = has_parts ? message.parts : std::vector<ContentPart>{{message.content}},
                       .is_list = has_parts && role_takes_parts[message.role],
                       .has_documents = false,
                       .json = std::move(json)});
  }
  for (const size_t index : chat.with_documents) entries.at(index).has_documents = true;
  return entries;
}

/// Many templates show only one system message, at the start.
void join_system_messages(std::vector<Entry>& entries) {
  const auto others = std::ranges::stable_partition(entries, [](const Entry& entry) { return entry.role == "system"; });
  if (others.begin() - entries.begin() < 2) return;
  std::vector<ContentPart>& parts = entries[0].parts;
  for (auto system = entries.begin() + 1; system != others.begin(); ++system) {
    parts.push_back({"\n\n"});
    parts.insert(parts.end(), system->parts.begin(), system->parts.end());
  }
  entries[0].is_list = false;
  entries.erase(entries.begin() + 1, others.begin());
}

/// Marks lie within the white space around the text, which a template may trim. An empty text gets none, as a template
/// may ask whether there is any.
void add_marks(std::vector<std::string>& texts, const Entry& entry, std::string_view opening, bool ends_opening,
               std::optional<Mark::Kind> end) {
  using enum Mark::Kind;
  const auto spelling = [&](Mark::Kind kind) { return Mark{kind, entry.index}.spelling(opening); };
  if (entry.has_documents) texts[0].insert(documents_stand_in.size(), spelling(documents));
  std::string* last_text = nullptr;
  const auto mark_end = [&](Mark::Kind kind) {
    if (last_text != nullptr) last_text->insert(trim_right(*last_text).size(), spelling(kind));
  };
  for (size_t i = 0; i < texts.size(); ++i) {
    if (const size_t text_size = trim_left(texts[i]).size(); text_size > 0) {
      if (last_text == nullptr && ends_opening) texts[i].insert(texts[i].size() - text_size, spelling(opening_end));
      last_text = &texts[i];
    }
    if (entry.parts[i].breakpoint) mark_end(entry.role == "system" ? system_breakpoint : breakpoint);
  }
  if (end) mark_end(*end);
}

std::optional<Mark::Kind> end_of(std::span<const Entry> entries, size_t index) {
  if (index + 1 == entries.size()) return Mark::Kind::question_end;
  // The results of one turn's calls arrive together.
  if (entries[index].role == "tool" && entries[index + 1].role == "tool") return std::nullopt;
  return entries[index].role == "system" ? Mark::Kind::system_end : Mark::Kind::message_end;
}

OrderedJson with_content(const Entry& entry, const std::vector<std::string>& texts) {
  OrderedJson json = entry.json;
  if (!entry.is_list) json["content"] = fmt::to_string(fmt::join(texts, ""));
  for (size_t i = 0; entry.is_list && i < texts.size(); ++i) json["content"].push_back(text_part(texts[i]));
  return json;
}

MarkedChat write_entries(std::span<const Entry> entries, const OrderedJson& tools, const PromptEncoder& encoder) {
  std::random_device random;
  MarkedChat chat{{.tools = tools}, {.tools = tools}, fmt::format("\xEF\xB7\x91{:010}{:010}", random(), random())};
  bool is_opening = true;
  for (size_t i = 0; i < entries.size(); ++i) {
    const Entry& entry = entries[i];
    std::vector<std::string> texts;
    for (const ContentPart& part : entry.parts) texts.push_back(part.text);
    texts = encoder.protect_parts(
        texts, entry.role == "assistant" ? PromptEncoder::Turn::assistant : PromptEncoder::Turn::user);
    if (entry.has_documents) texts[0].insert(0, documents_stand_in);
    chat.plain.messages.push_back(with_content(entry, texts));
    const bool ends_opening = entry.role != "system" && std::exchange(is_opening, false);
    add_marks(texts, entry, chat.mark_opening, ends_opening, end_of(entries, i));
    chat.marked.messages.push_back(with_content(entry, texts));
  }
  return chat;
}

}  // namespace

std::string Mark::spelling(std::string_view opening) const {
  return fmt::format("{}{}{}.", opening, static_cast<int>(kind), message);
}

std::optional<Mark> Mark::take(std::string_view& text) {
  if (text.empty() || text[0] < '0' || text[0] > '0' + static_cast<int>(Kind::question_end)) return std::nullopt;
  Mark mark{static_cast<Kind>(text[0] - '0'), 0};
  const auto [end, error] = std::from_chars(text.data() + 1, text.data() + text.size(), mark.message);
  const auto size = static_cast<size_t>(end - text.data());
  if (error != std::errc() || !text.substr(size).starts_with('.')) return std::nullopt;
  text.remove_prefix(size + 1);
  return mark;
}

MarkedChat mark_chat(const Chat& chat, const ChatTemplate& form, const PromptEncoder& encoder) {
  const OrderedJson tools = protected_json(chat.tools, encoder);
  std::vector<Entry> entries = entries_of(chat, form, encoder);
  MarkedChat marked = write_entries(entries, tools, encoder);
  if (marked.plain.dropped_by(form, chat.options).empty()) return marked;
  join_system_messages(entries);
  marked = write_entries(entries, tools, encoder);
  const std::vector<size_t> dropped = marked.plain.dropped_by(form, chat.options);
  if (dropped.empty()) return marked;
  const Entry& entry = entries[dropped[0]];
  throw NotShown(fmt::format("the chat template leaves out message {}, whose role is {:?}; join it with another",
                             entry.index + 1, entry.role),
                 NotShown::Part::message, entry.index);
}

}  // namespace kvpress::detail
