#pragma once

#include <kvpress/model/model.hpp>

namespace kvpress {

struct GenerateOptions {
  int64_t max_new_tokens = 256;
  double temperature = 0;  ///< 0 is greedy.
  double top_p = 1;
  int64_t top_k = 0;              ///< 0 for no limit.
  double repetition_penalty = 1;  ///< On the tokens of the answer so far.
  uint64_t seed = 0;
  bool ignore_stop_tokens = false;

  /// Throws if a value is out of range.
  void validate() const;
};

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
};

struct Generation {
  Session session;              ///< As it was when the last token was chosen. That token is not fed.
  std::vector<TokenId> tokens;  ///< Ends with the stop token, if `stopped`.
  std::vector<float> logprobs;  ///< The model's own, before temperature or truncation.
  bool stopped = false;         ///< Else it reached max_new_tokens or the model's maximum length.
  double question_seconds = 0;
  double decode_seconds = 0;  ///< Of the steps it took part in.
};

Generation generate(const Model& model, GenerationRequest request);

/// Decodes up to `batch_size` sequences together, without padding, and refills a finished one's place from `next`
/// until that gives none. `done` gets each with the index of its request. Each gives what it would give alone.
void generate_batch(const Model& model, int64_t batch_size,
                    const std::function<std::optional<GenerationRequest>()>& next,
                    const std::function<void(int64_t index, Generation)>& done);

}  // namespace kvpress
