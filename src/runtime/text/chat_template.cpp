#include <kvpress/text/chat_template.hpp>
#include <kvpress/text/text_file.hpp>
#include <mutex>

#include "core/fail.hpp"
#include "core/files.hpp"
#include "core/json.hpp"
#include "formats/gguf.hpp"
#include "formats/special_tokens.hpp"
#include "text/jinja/template.hpp"
#include "text/json_chat.hpp"
#include "text/unicode.hpp"

namespace kvpress {
namespace {

namespace fs = std::filesystem;
using detail::Field;
using jinja::Value;

/// A template as it was found, not yet parsed.
struct Source {
  std::string origin;
  std::string text;
  std::string problem;  ///< Why it could not be read, if so.
};

std::string read_text(const fs::path& file) {
  const std::string bytes = detail::read_bytes(file, 64 << 20);
  try {
    return decode_text(bytes, file.string());
  } catch (const InputError& error) {
    // Without its advice, as --encoding is for documents and data.
    const std::string_view message = error.what();
    detail::fail("{}; save the template as UTF-8", message.substr(0, message.rfind("; ")));
  }
}

/// The "chat_template" of a JSON file is one template, or several with names.
std::optional<Source> source_in_json(std::string_view text, const fs::path& file) {
  const detail::Json document = detail::parse_json(text, file.string());
  const Field field = Field(document, file)["chat_template"];
  if (!field) return std::nullopt;
  const std::string origin = "the chat template in " + file.string();
  if (!field.is_list()) return Source{origin, (field.is_object() ? field["default"] : field).text()};
  for (const Field& entry : field.items()) {
    if (entry["name"].text() == "default") return Source{origin, entry["template"].text()};
  }
  field.refuse("has no template named \"default\"");
}

bool is_json(std::string_view text, const fs::path& file) {
  if (file.extension() == ".json" || file.extension() == ".jinja") return file.extension() == ".json";
  text = detail::trim_left(text);
  return text.starts_with('{') && detail::trim_left(text.substr(1)).starts_with('"');
}

std::optional<Source> read_source(const fs::path& file) {
  std::string text = read_text(file);
  return is_json(text, file) ? source_in_json(text, file) : Source{file.string(), std::move(text)};
}

/// In the order of transformers' tokenizers. The last file is a processor's, and may be written for images.
std::optional<Source> find_source(const fs::path& folder) {
  for (const char* const name : {"chat_template.jinja", "tokenizer_config.json", "chat_template.json"}) {
    if (!exists(symlink_status(folder / name))) continue;
    try {
      if (auto source = read_source(folder / name)) return source;
    } catch (const InputError& error) {
      return Source{.problem = error.what()};
    }
  }
  return std::nullopt;
}

std::optional<Source> source_in_gguf(const detail::Gguf& file) {
  const Field field = file["tokenizer.chat_template"];
  if (!field) return std::nullopt;
  return Source{"the chat template in " + file.source(), field.text()};
}

Value value_of(const detail::OrderedJson& json) {
  if (json.is_string()) return json.get<std::string>();
  if (json.is_boolean()) return json.get<bool>();
  if (json.is_binary()) return Value::Digits{{json.get_binary().begin(), json.get_binary().end()}};
  if (json.is_number_integer()) return json.get<int64_t>();
  if (json.is_number()) return json.get<double>();
  if (json.is_null()) return nullptr;
  if (json.is_array()) {
    Value::List items;
    for (const detail::OrderedJson& item : json) items.push_back(value_of(item));
    return items;
  }
  Value::Entries entries;
  for (const auto& entry : json.items()) entries.emplace_back(entry.key(), value_of(entry.value()));
  return entries;
}

}  // namespace

struct ChatTemplate::Parts {
  Parts(std::optional<Source> found, detail::SpecialTokens special, std::string advice_on_errors = "")
      : source(std::move(found)), tokens(std::move(special)), advice(std::move(advice_on_errors)) {
    for (const char* const name : {"bos_token", "eos_token"}) tokens.try_emplace(name);
  }

  /// Parses on first use, so that work without a template never fails because of one.
  const jinja::Template& program() const {
    if (!source->problem.empty()) detail::fail("{}{}", source->problem, advice);
    const std::lock_guard lock(parsing);
    if (!parsed) parsed = naming_errors([&] { return jinja::Template(source->text); });
    return *parsed;
  }

  template <class Work>
  std::invoke_result_t<Work> naming_errors(const Work& work) const {
    try {
      return work();
    } catch (const InputError& error) {
      detail::fail("{}, {}{}", source->origin, error.what(), advice);
    }
  }

  std::optional<Source> source;
  detail::SpecialTokens tokens;
  std::string advice;
  mutable std::mutex parsing;
  mutable std::optional<jinja::Template> parsed;
  mutable std::mutex marking;
  mutable std::optional<std::string> markup;
};

ChatTemplate ChatTemplate::load(const fs::path& folder, const fs::path& template_file) {
  std::optional<detail::Gguf> gguf;
  if (is_regular_file(folder)) gguf.emplace(folder);
  detail::SpecialTokens tokens = gguf ? detail::read_special_tokens(*gguf) : detail::read_special_tokens(folder);
  if (template_file.empty()) {
    return ChatTemplate(std::make_shared<const Parts>(gguf ? source_in_gguf(*gguf) : find_source(folder),
                                                      std::move(tokens),
                                                      "; --chat-template FILE gives the model another template"));
  }
  std::optional<Source> source = read_source(template_file);
  if (!source) detail::fail("{} has no \"chat_template\"", template_file.string());
  auto parts = std::make_shared<const Parts>(std::move(source), std::move(tokens));
  parts->program();
  return ChatTemplate(std::move(parts));
}

ChatTemplate ChatTemplate::parse(std::string_view source, std::string bos_token, std::string eos_token) {
  auto parts = std::make_shared<const Parts>(
      Source{"the chat template", std::string(source)},
      detail::SpecialTokens{{"bos_token", std::move(bos_token)}, {"eos_token", std::move(eos_token)}});
  parts->program();
  return ChatTemplate(std::move(parts));
}

bool ChatTemplate::exists() const { return parts_->source.has_value(); }
std::string_view ChatTemplate::source() const { return exists() ? std::string_view(parts_->source->text) : ""; }
const std::string& ChatTemplate::bos_token() const { return parts_->tokens.at("bos_token"); }
const std::string& ChatTemplate::eos_token() const { return parts_->tokens.at("eos_token"); }

const std::string& ChatTemplate::markup() const {
  const std::lock_guard lock(parts_->marking);
  if (parts_->markup) return *parts_->markup;
  std::string text(source());
  for (const bool enable_thinking : {false, true}) {
    const PromptFrame around = frame("", {.enable_thinking = enable_thinking});
    text += around.context + around.after_question;
  }
  const std::vector<Message> with_system{{"system", " "}, {"user", " "}};
  const std::vector<Message> with_result{{"user", " "}, {"assistant", " "}, {"tool", " "}};
  for (const std::vector<Message>& messages : {with_system, with_result}) {
    try {
      text += render(messages);
    } catch (const InputError&) {
      continue;  // It has no such role.
    }
  }
  return parts_->markup.emplace(std::move(text));
}

std::string ChatTemplate::render(std::span<const Message> messages, const ChatOptions& options) const {
  return detail::JsonChat::of(messages).render(*this, options);
}

std::string detail::JsonChat::render(const ChatTemplate& chat, const ChatOptions& options) const {
  const ChatTemplate::Parts& parts = *chat.parts_;
  if (!chat.exists()) fail("this model has no chat template{}", parts.advice);
  const jinja::Template& program = parts.program();
  jinja::Variables variables{{"messages", value_of(messages)},
                             {"add_generation_prompt", options.add_generation_prompt},
                             {"enable_thinking", options.enable_thinking},
                             {"tools", value_of(tools)},
                             {"documents", nullptr}};
  for (const auto& [name, text] : parts.tokens) {
    if (!text.empty()) variables.emplace(name, text);
  }
  return parts.naming_errors([&] { return program.render(std::move(variables)); });
}

PromptFrame ChatTemplate::frame(std::string_view context, const ChatOptions& options, std::string_view system) const {
  if (!exists()) return {fmt::format("{}{}{}{}", bos_token(), system, system.empty() ? "" : "\n\n", context), "\n"};
  // The marker's last occurrence is ours, whatever the context holds.
  const std::string marker = "[[kvpress:question]]";
  std::vector<Message> messages{{"user", std::string(context) + marker}};
  if (!system.empty()) messages.insert(messages.begin(), {"system", std::string(system)});
  const std::string text = render(messages, options);
  const size_t split = text.rfind(marker);
  if (split == std::string::npos) {
    detail::fail("{} does not show the user's message as it is{}", parts_->source->origin, parts_->advice);
  }
  if (text.rfind(detail::trim(system), split) == std::string::npos)
    detail::fail("{} does not put the system message before the user's{}", parts_->source->origin, parts_->advice);
  return {text.substr(0, split), text.substr(split + marker.size())};
}

}  // namespace kvpress
