#pragma once

#include <kvpress/model/model.hpp>

#include "ops/sampling.hpp"

namespace kvpress::detail {

struct TokenRequest {
  ops::Draw draw;
  bool wants_all_logprobs = false;
};

struct NextToken {
  TokenId token = 0;
  float logprob = 0;
  at::Tensor all_logprobs;     ///< [vocab], on the CPU, if they were wanted
  std::exception_ptr failure;  ///< If set, the rest means nothing.
};

/// From `logits` ([vocab], on the CPU).
NextToken next_token(const at::Tensor& logits, const ops::Draw& draw);

/// One step of a batch through a model.
class Forward {
 public:
  /// As Model::forward_each().
  static Step::Outcome logits(const Model& model, std::span<const Model::Feed> batch, Logits which,
                              const Pause& pause = {});
  /// The same for one sequence, whose failure it throws.
  static at::Tensor alone(const Model& model, const Model::Feed& feed, Logits which, const Pause& pause);
  /// Shows `visit` the logits of all of its tokens, a few at a time, so that they take little memory: [tokens, vocab],
  /// on the CPU. Returns the last of these blocks.
  static at::Tensor in_blocks(const Model& model, const Model::Feed& feed, const Pause& pause,
                              const std::function<void(const at::Tensor& logits)>& visit);
  /// The token that follows each feed. A GPU chooses them itself, so that their logits need not cross to the host.
  static std::vector<NextToken> next_tokens(const Model& model, std::span<const Model::Feed> batch,
                                            std::span<const TokenRequest> requests);

 private:
  /// `to_read` makes of the logits, on their device, what the step brings to the host.
  static Step::Outcome run(const Model& model, std::span<const Model::Feed> batch, Logits which,
                           const std::function<at::Tensor(const at::Tensor& logits)>& to_read, const Pause& pause = {});
};

}  // namespace kvpress::detail
