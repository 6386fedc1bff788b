#pragma once

#include <filesystem>
#include <kvpress/text/message.hpp>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>

namespace kvpress {

namespace detail {
struct JsonChat;
}

struct ChatOptions {
  bool add_generation_prompt = true;
  bool enable_thinking = false;
};

/// The text that surrounds a user's question, split where the shared context ends.
struct PromptFrame {
  std::string context;         ///< The template's opening and the context.
  std::string after_question;  ///< The rest of the template, up to where the model's reply begins.
};

/// A model's own Jinja chat template, rendered as transformers renders it. Immutable and cheap to copy.
class ChatTemplate {
 public:
  /// The first template among chat_template.jinja, tokenizer_config.json and chat_template.json in a checkpoint's
  /// folder, or that of the GGUF file `folder`. A model may have none. One that cannot be read or parsed throws only
  /// when it is used. A `template_file`, of Jinja or of JSON with a "chat_template", replaces it, and throws at once.
  static ChatTemplate load(const std::filesystem::path& folder, const std::filesystem::path& template_file = {});
  static ChatTemplate parse(std::string_view source, std::string bos_token = "", std::string eos_token = "");

  /// False for a base model: render() then throws, and frame() falls back.
  bool exists() const;
  /// Its Jinja text. Empty if there is none, or it could not be read.
  std::string_view source() const;
  /// A text that spells all the tags that it may write, also those that it puts together from a role.
  const std::string& markup() const;
  const std::string& bos_token() const;
  const std::string& eos_token() const;

  std::string render(std::span<const Message> messages, const ChatOptions& options = {}) const;

  /// Renders one user message, `context` and then a question, after a `system` message if there is one. Without a
  /// template they follow the BOS token, with a blank line after the system's text and a newline after the question.
  PromptFrame frame(std::string_view context, const ChatOptions& options = {}, std::string_view system = {}) const;

 private:
  friend struct detail::JsonChat;
  struct Parts;
  explicit ChatTemplate(std::shared_ptr<const Parts> parts) : parts_(std::move(parts)) {}

  std::shared_ptr<const Parts> parts_;
};

}  // namespace kvpress
