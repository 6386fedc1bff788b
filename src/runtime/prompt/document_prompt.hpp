#pragma once

#include "prompt/prompt_encoder.hpp"

namespace kvpress::detail {

/// The prompt of a Context: documents at the start of a user's message, and a question after them. These are fed at
/// different times, and together they must spell what the whole would.
class DocumentPrompt {
 public:
  struct Question {
    std::vector<TokenId> tokens;
    int64_t closing_tokens = 0;  ///< At their end: the template's, and the answer prefix.
  };

  /// `pipeline` must outlive this.
  explicit DocumentPrompt(const Pipeline& pipeline, bool enable_thinking = false, std::string_view system = {});
  /// For what goes on from `context`.
  DocumentPrompt(const Pipeline& pipeline, const Context& context)
      : DocumentPrompt(pipeline, context.enable_thinking, context.system) {}

  /// The template's opening and the document.
  std::vector<TokenId> context(std::string_view document) const;
  /// The template's tokens before a document.
  int64_t opening_length() const;
  /// The spans of a new context.
  std::vector<ContextSpan> opening_spans(std::span<const Document> documents, bool protect_system) const;
  /// The spans of documents that follow a context of `context_tokens`.
  std::vector<ContextSpan> further_spans(int64_t context_tokens, std::span<const Document> documents) const;
  /// The rest of the prompt, after a context of `context_tokens`.
  Question question(int64_t context_tokens, std::string_view text, std::string_view answer_prefix) const;
  ReplyForm reply_to(const Question& question) const;

  /// Throws, naming `what`, unless a context and this question fit the model.
  void check_fit(std::string_view what, int64_t context_tokens, std::string_view text,
                 std::string_view answer_prefix) const;

 private:
  PromptFrame frame(std::string_view document) const;
  /// `text`, which is protected, as it goes on from a context of `context_tokens`.
  std::vector<TokenId> after_context(int64_t context_tokens, const std::string& text) const;

  const Pipeline& pipeline_;
  PromptEncoder encoder_;
  bool enable_thinking_;
  std::string system_;
};

/// DocumentPrompt::check_fit() for each of `questions` after `documents`, which start a context under `press` or add to
/// `earlier`. Returns the tokens of the longest.
int64_t check_questions(const Pipeline& pipeline, const std::optional<Context>& earlier,
                        std::span<const Document> documents, const AnyPress& press, const CompressOptions& options,
                        std::span<const std::string> questions, std::string_view answer_prefix);

}  // namespace kvpress::detail
