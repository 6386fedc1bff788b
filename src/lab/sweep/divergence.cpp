#include "sweep/divergence.hpp"

#include <ATen/ATen.h>

#include "model/prefill.hpp"

namespace kvpress::detail {

ForcedPass::ForcedPass(Model model, GenerationRequest request, std::span<const TokenId> answer)
    : model_(std::move(model)),
      session_(std::move(request.session)),
      tokens_(std::move(request.question)),
      prompt_(std::move(request.prompt)),
      question_tokens_(std::ssize(tokens_)) {
  tokens_.insert(tokens_.end(), answer.begin(), answer.end() - 1);
}

at::Tensor ForcedPass::logprobs(int64_t index) {
  const int64_t wanted = question_tokens_ - 1 + index;
  const auto feed = [&](int64_t count, Logits logits) {
    const std::span<const TokenId> tokens = std::span(tokens_).subspan(fed_, count);
    fed_ += count;
    return model_.forward(session_, tokens, Phase::question, logits);
  };
  if (wanted >= fed_) {
    // As in an engine, each prediction has the LongRoPE range of the tokens before it.
    reach_rope_range(model_, session_, wanted + 1 - fed_, {.prompt = prompt_});
    const std::optional<LongRope>& long_rope = model_.info()->long_rope;
    const int64_t in_range = long_rope ? long_rope->after - session_.tokens_seen() + fed_ : 0;
    const int64_t end = wanted < in_range ? std::min(in_range, std::ssize(tokens_)) : std::ssize(tokens_);
    // A short question and its answer take one step, whose spare logits cost less than a second step would.
    if (wanted - fed_ >= step_tokens) feed(wanted - fed_, Logits::none);
    last_logits_ = feed(std::min(step_tokens, end - fed_), Logits::all);
  }
  return last_logits_[wanted - fed_].log_softmax(0);
}

at::Tensor Divergence::next_reference() {
  if (compared_ < std::ssize(reference_->logprobs)) return reference_->logprobs[compared_];
  if (!recomputed_) recomputed_.emplace(model_, reference_->ask(), reference_->tokens);
  return recomputed_->logprobs(compared_);
}

void Divergence::add(const at::Tensor& logprobs) {
  const at::Tensor reference = next_reference();
  sum_ += std::max(0.0, (reference.exp() * (reference - logprobs)).sum(at::kDouble).item<double>());
  ++compared_;
}

}  // namespace kvpress::detail
