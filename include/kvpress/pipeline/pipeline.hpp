#pragma once

#include <kvpress/model/generation.hpp>
#include <kvpress/text/chat_template.hpp>
#include <kvpress/text/tokenizer.hpp>

namespace kvpress {

/// How users' text becomes a prompt.
struct PromptOptions {
  /// A Jinja file to use in place of the checkpoint's chat template.
  std::filesystem::path chat_template;
  /// A control token that a document, a question or a message spells out, such as `<|im_end|>`, stays ordinary text.
  /// Otherwise it is that token, as in transformers, and gives a warning.
  bool control_tokens_as_text = false;
};

struct CompressOptions {
  SessionOptions session;
  /// If not 0, the press acts after every so many tokens, which bounds the cache.
  int64_t prefill_chunk = 0;
  bool enable_thinking = false;
  Progress progress;
};

/// A compressed document, ready for questions.
struct Context {
  Session session;
  bool enable_thinking = false;
  double prefill_seconds = 0;  ///< Without the press's time, which the session has.
  int64_t added_tokens = 0;    ///< Learned tokens that the press put after the document.

  int64_t tokens() const { return session.tokens_seen() - added_tokens; }
  void save(const std::filesystem::path& file) const;
};

struct AnswerOptions {
  GenerateOptions generate;
  std::string answer_prefix;
  /// Gets the text piece by piece.
  std::function<void(std::string_view)> on_text;
};

struct Answer : Generation {
  std::string text;
};

/// A model with its tokenizer and chat template. Immutable, cheap to copy and safe to share between threads.
class Pipeline {
 public:
  static Pipeline load(const std::string& folder_or_name, const ModelOptions& options = {});
  static Pipeline load(const std::string& folder_or_name, const ModelOptions& options, const PromptOptions& prompts);

  const Model& model() const { return model_; }
  const Tokenizer& tokenizer() const { return tokenizer_; }
  const ChatTemplate& chat() const { return chat_; }
  const PromptOptions& prompt_options() const { return prompts_; }

  /// Puts `document` at the start of a user's message, and feeds and compresses the prompt up to its end.
  Context compress(std::string_view document, const AnyPress& press = {}, const CompressOptions& options = {}) const;
  /// Opens what Context::save() wrote. `make_press` turns the saved spec into a press, as kvpress::make_press does.
  Context load_context(const std::filesystem::path& file,
                       const std::function<AnyPress(const std::string& spec)>& make_press) const;

  /// Answers from a fork, so that questions do not affect each other.
  Answer answer(const Context& context, std::string_view question, const AnswerOptions& options = {}) const;
  /// Spares the copy of the cache.
  Answer answer(Context&& context, std::string_view question, const AnswerOptions& options = {}) const;

  // The parts of the above, for callers that batch.
  std::vector<TokenId> context_tokens(std::string_view document, bool enable_thinking = false) const;
  PromptInfo prompt_info(bool enable_thinking = false) const;
  GenerationRequest request(Context context, std::string_view question, const AnswerOptions& options = {}) const;
  /// Generates and decodes the answer to `request`.
  Answer complete(GenerationRequest request, const std::function<void(std::string_view)>& on_text = {}) const;

 private:
  Pipeline(Model model, Tokenizer tokenizer, ChatTemplate chat, PromptOptions prompts)
      : model_(std::move(model)),
        tokenizer_(std::move(tokenizer)),
        chat_(std::move(chat)),
        prompts_(std::move(prompts)) {}

  Model model_;
  Tokenizer tokenizer_;
  ChatTemplate chat_;
  PromptOptions prompts_;
};

}  // namespace kvpress
