#pragma once

#include <kvpress/press/choice.hpp>
#include <kvpress/press/runner.hpp>

#include "cache/replacement.hpp"

namespace kvpress::detail {

/// What a session's Runner can do beyond its public interface: try a smaller cache before it takes it. Replacements
/// come one for each of layers(). Each prompt follows the context alone, and none stays.
class Trials : public Runner {
 public:
  struct Continuation {
    std::vector<TokenId> prompt;
    std::vector<TokenId> answer;
    at::Tensor logits;  ///< [answer, vocab], on the CPU: those from which each token was chosen
  };

  /// The model's greedy answers, which end with `stop` or at `most_tokens`. None if its passes give no logits.
  virtual std::vector<Continuation> continue_each(std::span<const std::vector<TokenId>> prompts, int64_t most_tokens,
                                                  std::optional<TokenId> stop) = 0;
  /// The logits that each of `known` has with `replacements`.
  virtual std::vector<at::Tensor> logits_with(std::span<const Replacement> replacements,
                                              std::span<const Continuation> known) = 0;
  virtual void adopt(std::span<const Replacement> replacements) = 0;
  virtual void report(const Choice& choice) = 0;
};

}  // namespace kvpress::detail
