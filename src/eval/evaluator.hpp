#pragma once

#include "eval/samples.hpp"

namespace kvpress::detail {

struct Grade {
  double score = 0;               ///< For text to predict, its mean log-probability.
  bool cut_off_thinking = false;  ///< The reply ended before its thinking did, so it has no answer.
};

/// How one press did on one sample.
struct Outcome {
  std::string text;  ///< The whole reply, with any thinking.
  Grade grade;
  double kl = 0;  ///< KL(uncompressed ‖ compressed), averaged over the uncompressed model's answer.
  CacheStats cache;
  double compress_seconds = 0;
  int64_t decode_steps = 0;
  double decode_seconds = 0;
  std::vector<std::string> warnings;
};

struct EvaluationOptions {
  CompressOptions cache;
  bool query_aware = false;
  bool uses_template = true;  ///< False for text to predict, which then needs no working chat template.
};

/// Tries presses on samples. One prefill serves all presses that allow it, and all questions about one context in a
/// row.
class Evaluator {
 public:
  Evaluator(Pipeline pipeline, std::span<const AnyPress> presses, EvaluationOptions options);

  /// Throws if the sample does not fit the model.
  void check(const Sample& sample) const;
  /// Runs the uncompressed model, in its own cache type, on a sample that must outlive the calls of evaluate().
  Outcome begin(const Sample& sample);
  Outcome evaluate(const AnyPress& press) const;
  /// Grades what follows the reply's thinking.
  Grade grade(const Sample& sample, std::string_view reply) const;

 private:
  std::vector<TokenId> context_of(const Sample& sample) const;
  Session from_recording(const AnyPress& press) const;
  Session compress(const AnyPress& press) const;
  GenerationRequest request(Session session) const;
  Outcome answer(const Session& context, const std::function<void(TokenId, const at::Tensor&)>& on_token) const;
  bool records_fit() const;
  bool can_share(const AnyPress& press) const;

  Pipeline pipeline_;
  EvaluationOptions options_;
  PromptInfo prompt_;
  std::string after_question_;
  Needs recorded_;

  const Sample* sample_ = nullptr;
  std::vector<TokenId> context_;
  std::optional<Session> whole_;
  std::vector<TokenId> reference_tokens_;
  std::vector<at::Tensor> reference_logprobs_;
  Outcome reference_;
};

}  // namespace kvpress::detail
