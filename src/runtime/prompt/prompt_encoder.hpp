#pragma once

#include <kvpress/pipeline/pipeline.hpp>

namespace kvpress::detail {

/// A space belongs to the word after it, so a template's last ones wait for the text that follows.
inline std::string_view without_last_spaces(std::string_view opening) {
  return opening.substr(0, opening.find_last_not_of(' ') + 1);
}

/// Warns `session` if the model has none.
void warn_without_template(const Pipeline& pipeline, Session& session);

/// Throws if a text of so many bytes is too long to be worth tokenizing.
void check_text_size(const Pipeline& pipeline, size_t bytes, int64_t most_tokens);

/// Turns a prompt into tokens, so that users' text in it stays text. That goes through protect() before a template sees
/// it, and the prompt through encode() or encode_continuation().
class PromptEncoder {
 public:
  /// Whose turn a text is part of. In the assistant's, the tags around its thinking and calls are meant as such.
  enum class Turn { user, assistant };

  /// `pipeline` must outlive this. Throws if its chat template cannot be used, unless the text goes into none.
  explicit PromptEncoder(const Pipeline& pipeline, bool uses_template = true);

  /// Keeps control tokens as text, whatever the pipeline's options say.
  PromptEncoder& for_untrusted_text() {
    as_text_ = true;
    return *this;
  }

  /// Breaks up the control tokens that `text` spells, if they are to stay text.
  std::string protect(std::string_view text, Turn turn = Turn::user) const;
  /// For texts that a template may join, so that no control token is spelled across them either.
  std::vector<std::string> protect_parts(std::span<const std::string> parts, Turn turn) const;
  std::vector<TokenId> encode(std::string_view prompt) const { return encode(prompt, false); }
  std::vector<TokenId> encode_continuation(std::string_view prompt) const { return encode(prompt, true); }

 private:
  std::vector<Tokenizer::AddedToken> control_tokens_in(std::string_view text, Turn turn) const;
  std::vector<TokenId> encode(std::string_view prompt, bool continues) const;

  const Pipeline& pipeline_;
  bool as_text_;
  std::vector<TokenId> template_tokens_;  ///< The added tokens that it spells, in rising order
};

}  // namespace kvpress::detail
