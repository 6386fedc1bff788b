#pragma once

#include <kvpress/pipeline/pipeline.hpp>

namespace kvpress::detail {

/// A space belongs to the word after it, so a template's last ones wait for the text that follows.
inline std::string_view without_last_spaces(std::string_view opening) {
  return opening.substr(0, opening.find_last_not_of(' ') + 1);
}

/// Warns `session` if the model has none.
void warn_without_template(const Pipeline& pipeline, Session& session);

/// Turns users' text and the template around it into tokens. The parts of a prompt are fed at different times, and
/// together they must spell what the whole would.
class PromptEncoder {
 public:
  struct Question {
    std::vector<TokenId> tokens;
    int64_t closing_tokens = 0;  ///< At their end: the template's, and the answer prefix.
  };

  /// Whose turn a text is part of. In the assistant's, the tags around its thinking and calls are meant as such.
  enum class Turn { user, assistant };

  /// `pipeline` must outlive this. Throws if its chat template cannot be used, unless the text goes into none.
  explicit PromptEncoder(const Pipeline& pipeline, bool uses_template = true);

  /// Keeps control tokens as text, whatever the pipeline's options say.
  PromptEncoder& for_untrusted_text() {
    as_text_ = true;
    return *this;
  }
  /// Puts `system` before every context.
  PromptEncoder& with_system(std::string_view system);

  /// The template's opening and the document.
  std::vector<TokenId> context(std::string_view document, bool enable_thinking) const;
  /// The template's tokens before a document.
  int64_t opening_length(bool enable_thinking) const;
  /// The spans of a new context, with one for a protected system prompt.
  std::vector<ContextSpan> opening_spans(std::span<const Document> documents, const CompressOptions& options) const;
  /// The spans of documents that follow a context of `context_tokens`.
  std::vector<ContextSpan> further_spans(int64_t context_tokens, std::span<const Document> documents,
                                         bool enable_thinking) const;
  /// The rest of the prompt, after a context of `context_tokens`.
  Question question(int64_t context_tokens, std::string_view text, std::string_view answer_prefix,
                    bool enable_thinking) const;
  /// For the reply to `question`, which ends with so many of the template's tokens and the answer prefix's.
  ReplyForm reply_after(std::span<const TokenId> question, int64_t closing_tokens) const;
  /// Throws if a text of so many bytes is too long to be worth tokenizing.
  void check_size(size_t bytes, int64_t most_tokens) const;

  /// Throws, naming `what`, unless a context and this question fit the model.
  void check_fit(std::string_view what, int64_t context_tokens, std::string_view text, std::string_view answer_prefix,
                 bool enable_thinking) const;
  /// Likewise for each of `questions` after `documents`, which start a context under `press` or add to `earlier`.
  /// Returns the tokens of the longest.
  int64_t check_questions(const std::optional<Context>& earlier, std::span<const Document> documents,
                          const AnyPress& press, const CompressOptions& options, std::span<const std::string> questions,
                          std::string_view answer_prefix);

  // For callers that build a prompt themselves: users' text goes through protect(), and the prompt through one of the
  // other two.
  std::string protect(std::string_view text, Turn turn = Turn::user) const;
  /// For texts that a template may join, so that no control token is spelled across them either.
  std::vector<std::string> protect_parts(std::span<const std::string> parts, Turn turn) const;
  std::vector<TokenId> encode(std::string_view prompt) const { return encode(prompt, false); }
  std::vector<TokenId> encode_continuation(std::string_view prompt) const { return encode(prompt, true); }

 private:
  std::vector<Tokenizer::AddedToken> control_tokens_in(std::string_view text, Turn turn) const;
  std::vector<TokenId> encode(std::string_view prompt, bool continues) const;
  PromptFrame frame(std::string_view document, bool enable_thinking) const;
  /// `text`, which is protected, as it goes on from a context of `context_tokens`.
  std::vector<TokenId> after_context(int64_t context_tokens, const std::string& text, bool enable_thinking) const;

  const Pipeline& pipeline_;
  bool as_text_;
  std::vector<TokenId> template_tokens_;  ///< The added tokens that it spells, in rising order
  std::string system_;
};

}  // namespace kvpress::detail
