#pragma once

#include <kvpress/engine/generation.hpp>
#include <random>

namespace kvpress::detail {

/// Chooses one sequence's tokens. Its draws depend on the seed alone, on any platform.
class Sampler {
 public:
  explicit Sampler(const GenerateOptions& options) : options_(options), random_(options.seed) {}

  TokenId choose(std::span<const float> logits, std::span<const TokenId> so_far);

 private:
  TokenId draw(std::span<const float> logits);

  GenerateOptions options_;
  std::mt19937_64 random_;
};

}  // namespace kvpress::detail
