#pragma once

#include <kvpress/engine/generation.hpp>

// How far a compressed cache's predictions lie from the uncompressed model's, along the latter's answer.
namespace kvpress::detail {

/// The model's predictions along a given answer, from steps that each feed many tokens.
class ForcedPass {
 public:
  /// The most tokens that one step predicts, which bounds its logits.
  static constexpr int64_t step_tokens = 64;

  /// `request` gives the context and the question. Its press may act on neither the question nor the answer.
  ForcedPass(Model model, GenerationRequest request, std::span<const TokenId> answer);

  /// The log-probabilities ([vocab]) that the answer's token `index` is chosen from. Indices may not fall.
  at::Tensor logprobs(int64_t index);

 private:
  Model model_;
  Session session_;
  std::vector<TokenId> tokens_;  ///< The question, and the answer without its last token
  PromptInfo prompt_;
  int64_t question_tokens_;
  int64_t fed_ = 0;
  at::Tensor last_logits_;  ///< [tokens of the last step, vocab]
};

/// The uncompressed model's answer to a question.
struct ReferenceAnswer {
  std::vector<TokenId> tokens;
  std::vector<at::Tensor> logprobs;  ///< [vocab] each, for as many leading tokens as there was memory for
  /// Asks the question again, for the predictions that were not kept.
  std::function<GenerationRequest()> ask;
};

/// Sums KL(reference ‖ other) over a reference answer, token by token.
class Divergence {
 public:
  /// `reference` must outlive the object.
  Divergence(Model model, const ReferenceAnswer& reference) : model_(std::move(model)), reference_(&reference) {}

  /// Takes the other cache's log-probabilities ([vocab]) for the reference's token number compared().
  void add(const at::Tensor& logprobs);
  /// Frees what add() may hold to recompute the reference's predictions.
  void release_memory() { recomputed_.reset(); }
  int64_t compared() const { return compared_; }
  bool is_complete() const { return compared_ == std::ssize(reference_->tokens); }
  /// In nats a token.
  double mean() const { return sum_ / static_cast<double>(compared_); }

 private:
  at::Tensor next_reference();

  Model model_;
  const ReferenceAnswer* reference_;
  std::optional<ForcedPass> recomputed_;
  double sum_ = 0;
  int64_t compared_ = 0;
};

}  // namespace kvpress::detail
