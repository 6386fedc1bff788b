#pragma once

#include <kvpress/engine/generation.hpp>
#include <kvpress/text/chat_template.hpp>
#include <kvpress/text/tokenizer.hpp>

namespace kvpress {

/// How users' text becomes a prompt.
struct PromptOptions {
  /// A Jinja file to use in place of the checkpoint's chat template.
  std::filesystem::path chat_template;
  /// A control token that a document, a question or a message spells out, such as `<|im_end|>`, stays ordinary text.
  /// Otherwise it is that token, as in transformers, and can end the turn or open another.
  bool control_tokens_as_text = true;
};

struct CompressOptions {
  SessionOptions session;
  /// If not 0, the press acts after every so many tokens, which bounds the cache.
  int64_t prefill_chunk = 0;
  bool enable_thinking = false;
  Progress progress;
  /// A system prompt. A Conversation may have it among its opening messages instead.
  std::string system;
  /// Keeps the system prompt whole, on top of any budget.
  bool protect_system = true;
  /// Under SessionOptions::cache_limit, the room to leave for a question and for its answer.
  int64_t question_tokens = 256;
  int64_t answer_tokens = 256;
};

/// A text that is compressed on its own.
struct Document {
  std::string text;
  bool protect = false;  ///< No press evicts from it.
};

/// What a saved cache must be opened with, beside its model. Empty where that is not known.
struct PromptDigests {
  std::string tokenizer;
  std::string chat_template;
};

/// Compressed documents, ready for questions.
struct Context {
  Session session;
  bool enable_thinking = false;
  double prefill_seconds = 0;  ///< Without the press's time, which the session has.
  int64_t added_tokens = 0;    ///< Learned tokens that the press put after the document.
  std::string system;
  PromptDigests digests;

  /// Shares the cache with this one, and costs next to nothing.
  Context fork() const { return {session.fork(), enable_thinking, 0, added_tokens, system, digests}; }
  int64_t tokens() const { return session.tokens_seen() - added_tokens; }
  void save(const std::filesystem::path& file) const;
};

struct AnswerOptions {
  GenerateOptions generate;
  std::string answer_prefix;
  /// Gets the text piece by piece.
  std::function<void(std::string_view)> on_text;
};

/// A model with its tokenizer and chat template. Immutable, cheap to copy and safe to share between threads.
class Pipeline {
 public:
  static Pipeline load(const std::string& folder_or_name, const ModelOptions& options = {},
                       const PromptOptions& prompts = {});

  const Model& model() const { return model_; }
  const Tokenizer& tokenizer() const { return tokenizer_; }
  const ChatTemplate& chat() const { return chat_; }
  const PromptOptions& prompt_options() const { return prompts_; }
  const PromptDigests& digests() const { return digests_; }
  /// The same model and template, with another PromptOptions::control_tokens_as_text.
  Pipeline with_control_tokens_as_text(bool as_text) const {
    Pipeline copy = *this;
    copy.prompts_.control_tokens_as_text = as_text;
    return copy;
  }

  /// Puts `document` at the start of a user's message, and feeds and compresses the prompt up to its end.
  Context compress(std::string_view document, const AnyPress& press = {}, const CompressOptions& options = {}) const;
  /// The same for several documents, which follow each other in the message with nothing put in between. A ratio
  /// applies to each once; a budget bounds them all together.
  Context compress_documents(const std::vector<Document>& documents, const AnyPress& press = {},
                             const CompressOptions& options = {}) const;
  /// Adds documents under the context's own press, session options and system prompt; of `options`, the rest counts.
  /// Under a ratio, the earlier ones stay as they are. If this throws, the context is unchanged.
  void add_documents(Context& context, const std::vector<Document>& documents,
                     const CompressOptions& options = {}) const;

  /// Opens what Context::save() wrote with this model, tokenizer and template. Unless its press is built in,
  /// `make_press` must turn the saved spec into one.
  Context load_context(const std::filesystem::path& file,
                       const std::function<AnyPress(const std::string& spec)>& make_press = {}) const;

  /// Answers from a fork, so that questions do not affect each other.
  Answer answer(const Context& context, std::string_view question, const AnswerOptions& options = {}) const;
  /// Frees the context as soon as the answer no longer needs it.
  Answer answer(Context&& context, std::string_view question, const AnswerOptions& options = {}) const;

  // Requests, for an Engine or for complete().
  GenerationRequest request(Context context, std::string_view question, const AnswerOptions& options = {}) const;
  /// For the reply to `messages`. Each is a span of its own, so an Engine reuses those that it has seen.
  GenerationRequest chat_request(std::vector<Message> messages, const AnyPress& press = {},
                                 const CompressOptions& compress = {}, const AnswerOptions& options = {}) const;
  /// Generates and decodes the answer to `request`.
  Answer complete(GenerationRequest request, const std::function<void(std::string_view)>& on_text = {}) const;

  // For callers that feed a session themselves.
  std::vector<TokenId> context_tokens(std::string_view document, bool enable_thinking = false) const;
  PromptInfo prompt_info(bool enable_thinking = false) const;

 private:
  Pipeline(Model model, Tokenizer tokenizer, ChatTemplate chat, PromptOptions prompts);

  Model model_;
  Tokenizer tokenizer_;
  ChatTemplate chat_;
  PromptOptions prompts_;
  PromptDigests digests_;
};

}  // namespace kvpress
