#pragma once

#include "prompt/chat_prompt.hpp"
#include "server/errors.hpp"

namespace kvpress::server {

struct Prompt : detail::CutPrompt {
  std::string text;  ///< Of a plain completion
};

/// A request's messages and tools. `body` is the text that it was parsed from. Throws, naming the field, if they are
/// not valid.
detail::Chat read_chat(const Field& request, std::string_view body, const ChatOptions& options);

/// Throws for the field that the template leaves out.
[[noreturn]] void refuse_field(const Field& request, const detail::NotShown& fault);

/// Turns the prompts of requests into tokens. Any thread may call it. Errors name the field that is at fault.
class PromptReader {
 public:
  /// `pipeline` must outlive this. Throws if it has a chat template that cannot be used.
  explicit PromptReader(const Pipeline& pipeline);

  /// For a `chat` that was read from `request`.
  Prompt of_chat(const detail::Chat& chat, const Field& request) const;
  /// Throws NotShown if the template leaves out a part of it.
  Prompt of_chat(const detail::Chat& chat) const;
  /// From `prompt`: a text or a list of tokens, or several of either.
  std::vector<Prompt> completions(const Field& request) const;
  /// From a list of ids.
  std::vector<TokenId> tokens(const Field& list) const;
  /// Control tokens in it are meant as such.
  std::vector<TokenId> tokens(const Field& text, bool with_leading_tokens) const;
  /// Throws if no answer could follow `prompt`, which came from the field `name`.
  void check_length(const Prompt& prompt, const std::string& name) const;

 private:
  void check_size(size_t bytes, const std::string& name) const;

  const Pipeline& pipeline_;
  detail::PromptEncoder encoder_;
};

}  // namespace kvpress::server
