#include <kvpress/text/chat_template.hpp>
#include <kvpress/text/text_file.hpp>

#include "core/fail.hpp"
#include "core/json.hpp"
#include "text/jinja/template.hpp"

namespace kvpress {
namespace {

using detail::Field;
using jinja::Value;

std::string token_text(const Field& token) { return token.is_object() ? token["content"].text() : token.text_or(""); }

/// A config holds one template, or a list of named ones.
std::optional<std::string> default_template(const Field& field) {
  if (!field.is_list()) return field ? std::optional(field.text()) : std::nullopt;
  for (const Field& entry : field.items()) {
    if (entry["name"].text() == "default") return entry["template"].text();
  }
  field.refuse("has no template named \"default\"");
}

detail::Json read_optional(const std::filesystem::path& file) {
  return exists(file) ? detail::read_json(file) : detail::Json::object();
}

auto naming_errors(const std::string& origin, const auto& work) {
  try {
    return work();
  } catch (const InputError& error) {
    detail::fail("{}, {}", origin, error.what());
  }
}

}  // namespace

struct ChatTemplate::Parts {
  std::optional<jinja::Template> program;
  std::string origin;
  std::string bos_token;
  std::string eos_token;

  Parts(const std::optional<std::string>& source, std::string place, std::string bos, std::string eos)
      : origin(std::move(place)), bos_token(std::move(bos)), eos_token(std::move(eos)) {
    if (source) program = naming_errors(origin, [&] { return jinja::Template(*source); });
  }
};

ChatTemplate ChatTemplate::load(const std::filesystem::path& folder) {
  const auto config_file = folder / "tokenizer_config.json";
  const auto tokens_file = folder / "special_tokens_map.json";
  const auto template_file = folder / "chat_template.jinja";
  const detail::Json config_json = read_optional(config_file);
  const detail::Json tokens_json = read_optional(tokens_file);
  const Field config(config_json, config_file);
  const auto token = [&](const char* key) {
    return token_text(config[key].otherwise(Field(tokens_json, tokens_file)[key]));
  };
  const bool own_file = std::filesystem::exists(template_file);
  return ChatTemplate(std::make_shared<const Parts>(
      own_file ? read_text_file(template_file) : default_template(config["chat_template"]),
      own_file ? template_file.string() : "the chat template in " + config_file.string(), token("bos_token"),
      token("eos_token")));
}

ChatTemplate ChatTemplate::parse(std::string_view source, std::string bos_token, std::string eos_token) {
  return ChatTemplate(std::make_shared<const Parts>(std::string(source), "the chat template", std::move(bos_token),
                                                    std::move(eos_token)));
}

bool ChatTemplate::exists() const { return parts_->program.has_value(); }
const std::string& ChatTemplate::bos_token() const { return parts_->bos_token; }
const std::string& ChatTemplate::eos_token() const { return parts_->eos_token; }

std::string ChatTemplate::render(std::span<const Message> messages, const ChatOptions& options) const {
  if (!exists()) detail::fail("this model has no chat template");
  Value::List list;
  for (const auto& [role, content] : messages) list.emplace_back(Value::Map{{"role", role}, {"content", content}});
  Value::Map variables{{"messages", std::move(list)},
                       {"add_generation_prompt", options.add_generation_prompt},
                       {"enable_thinking", options.enable_thinking},
                       {"tools", nullptr},
                       {"documents", nullptr}};
  if (!bos_token().empty()) variables.emplace_back("bos_token", bos_token());
  if (!eos_token().empty()) variables.emplace_back("eos_token", eos_token());
  return naming_errors(parts_->origin, [&] { return parts_->program->render(variables); });
}

PromptFrame ChatTemplate::frame(std::string_view context, const ChatOptions& options) const {
  if (!exists()) return {bos_token() + std::string(context), "\n"};
  // The marker's last occurrence is ours, whatever the context holds.
  const std::string marker = "[[kvpress:question]]";
  const Message message{"user", std::string(context) + marker};
  const std::string text = render({&message, 1}, options);
  const size_t split = text.rfind(marker);
  if (split == std::string::npos) detail::fail("{} does not show the user's message as it is", parts_->origin);
  return {text.substr(0, split), text.substr(split + marker.size())};
}

}  // namespace kvpress
