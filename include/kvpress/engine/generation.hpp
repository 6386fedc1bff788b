#pragma once

#include <kvpress/model/model.hpp>
#include <kvpress/text/tokenizer.hpp>
#include <stop_token>

namespace kvpress {

struct GenerateOptions {
  int64_t max_new_tokens = 256;
  double temperature = 0;  ///< 0 is greedy.
  double top_p = 1;
  int64_t top_k = 0;              ///< 0 for no limit.
  double repetition_penalty = 1;  ///< On the tokens of the prompt, evicted or not, and of the answer so far.
  uint64_t seed = 0;
  bool ignore_stop_tokens = false;
  /// The answer ends before the first of these, which may spell special tokens. In a reply's thinking and tool calls,
  /// only those count that have one of the tags around them. Up to 64, of up to 1,024 bytes each.
  std::vector<std::string> stop;
  /// A decoding press evicts from the answer alone, and leaves the context and the question as they are.
  bool protect_prompt = false;
  /// Any thread may end the answer through this. What there is of it is kept.
  std::stop_token cancel;

  /// Throws if a value is out of range.
  void validate() const;
};

/// A system prompt, a document or a turn: tokens that are fed, compressed and sealed together.
struct ContextSpan {
  std::vector<TokenId> tokens;
  bool protect = false;        ///< No press evicts them.
  int64_t opening_tokens = 0;  ///< As in PromptInfo.
  bool is_stored = true;       ///< An Engine keeps the prefix that ends here for later requests.
  /// An earlier question or answer is fed in its own phase, so that a decoding press counts it as it did then. A
  /// request with such a span shares no prefix.
  Phase phase = Phase::context;
};

/// What an answer's text is, and so where stop strings count.
struct ReplyForm {
  /// It goes on from the question's text and starts no turn. So it keeps its first space, and is all content.
  bool continues_text = false;
  bool starts_as_thinking = false;  ///< The prompt has opened the tag.
  bool offers_tools = false;
  bool shows_tags = false;  ///< Those around thinking and calls are in the text even if they are special tokens.
};

/// What must still fit a session's cache limit after a request.
struct LaterTokens {
  int64_t context = 0;  ///< Of one more span
  int64_t question = 0;
  int64_t answer = 0;
};

/// One answer to generate: from a session, which may be new, a fork or loaded, after more context and a question.
struct GenerationRequest {
  Session session;
  std::vector<TokenId> question;
  GenerateOptions options;
  /// The number of tokens at the end of `question` that a question-guided press does not take as part of it.
  int64_t closing_tokens = 0;
  /// Gets each token as it is chosen, with the model's log-probabilities ([vocab]) at that point.
  std::function<void(TokenId, const at::Tensor& logprobs)> on_token;
  /// Tokens to take in place of the first choices, to measure how likely the model finds them.
  std::vector<TokenId> forced;

  /// Fed before the question. If the session is new, an Engine reuses the leading spans that it has seen before.
  std::vector<ContextSpan> context;
  /// For presses that ask the model about `context`.
  PromptInfo prompt;
  /// In place of EngineOptions::prefill_chunk.
  std::optional<int64_t> prefill_chunk;
  /// Without it there is no text, and there can be no stop string.
  std::optional<Tokenizer> tokenizer;

  /// An Engine shares prefixes only between requests in which this is equal, such as those of one tenant.
  std::string prefix_salt;
  /// No decoding press evicts from the question, and it is not quantized. The context is not protected by this.
  bool protect_question = false;
  /// Under an Engine's limit, the answer's tokens to reserve memory for, in place of max_new_tokens; fewer if they
  /// could never fit. A longer answer takes what is free, and is cut off if nothing is.
  std::optional<int64_t> reserved_tokens;
  ReplyForm reply;
  /// Gets the log-probabilities ([tokens, vocab]) that follow each token of the context and the question, in order and
  /// a few at a time. Such a request shares no prefix.
  std::function<void(const at::Tensor& logprobs)> on_prompt;
  /// Hears before each layer how far the context has come, and then the question. If it throws, the request fails.
  Progress progress;
  /// For a request that only feeds its context, with max_new_tokens = 0.
  LaterTokens later;
};

struct Generation {
  Session session;              ///< As it was when the last token was chosen. That token is not fed.
  std::vector<TokenId> tokens;  ///< Ends with the stop token, or the one that completed a stop string, if `stopped`.
  std::vector<float> logprobs;  ///< The model's own, before temperature or truncation.
  /// Else it was cancelled, or reached max_new_tokens, the model's maximum length or the cache limit.
  bool stopped = false;
  double question_seconds = 0;
  double decode_seconds = 0;  ///< Of the steps it took part in.
  bool cancelled = false;
  int64_t cached_tokens = 0;  ///< Of the request's `context`, those that needed no prefill.
};

struct Answer : Generation {
  std::string text;  ///< Without the stop string.
};

Generation generate(const Model& model, GenerationRequest request);

/// Decodes up to `batch_size` sequences together, without padding, and refills a finished one's place from `next`
/// until that gives none. `done` gets each with the index of its request. Each gives what it would give alone.
///
/// If one fails, those under way are finished, no more are taken, and its error is thrown. An Engine can go on.
void generate_batch(const Model& model, int64_t batch_size,
                    const std::function<std::optional<GenerationRequest>()>& next,
                    const std::function<void(int64_t index, Generation)>& done);

}  // namespace kvpress
