#pragma once

#include <kvpress/engine/generation.hpp>
#include <random>
#include <unordered_set>

#include "ops/sampling.hpp"

namespace kvpress::detail {

/// Says how each of one sequence's tokens is to be chosen. Its draws depend on the seed alone, on any platform.
class Sampler {
 public:
  explicit Sampler(const GenerateOptions& options)
      : settings_{.temperature = options.temperature,
                  .top_p = options.top_p,
                  .top_k = options.top_k,
                  .penalty = options.repetition_penalty},
        random_(options.seed) {}

  /// It holds until the next call of note().
  ops::Draw next_draw() {
    ops::Draw draw = settings_;
    draw.penalised = penalised_;
    draw.point = static_cast<double>(random_() >> 11) * 0x1p-53;
    return draw;
  }

  /// Takes note of a token of the prompt or the answer.
  void note(TokenId token) {
    if (settings_.penalty != 1 && seen_.insert(token).second) penalised_.push_back(token);
  }

 private:
  ops::Draw settings_;
  std::mt19937_64 random_;
  std::unordered_set<TokenId> seen_;
  std::vector<TokenId> penalised_;
};

}  // namespace kvpress::detail
