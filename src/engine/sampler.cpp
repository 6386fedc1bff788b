#include "engine/sampler.hpp"

#include <cmath>

namespace kvpress::detail {
namespace {

TokenId highest(std::span<const float> logits) {
  // Finding the maximum and then its place vectorises; std::max_element does not.
  const float* const values = logits.data();
  const size_t count = logits.size();
  float best = values[0];
#pragma omp simd reduction(max : best)
  for (size_t i = 0; i < count; ++i) best = values[i] > best ? values[i] : best;
  return static_cast<TokenId>(std::ranges::find(logits, best) - logits.begin());
}

}  // namespace

TokenId Sampler::choose(std::span<const float> logits, std::span<const TokenId> so_far) {
  std::vector<float> penalised;
  if (options_.repetition_penalty != 1) {
    const auto penalty = static_cast<float>(options_.repetition_penalty);
    penalised.assign(logits.begin(), logits.end());
    for (const TokenId token : so_far)
      penalised[token] = logits[token] > 0 ? logits[token] / penalty : logits[token] * penalty;
    logits = penalised;
  }
  return options_.temperature == 0 ? highest(logits) : draw(logits);
}

TokenId Sampler::draw(std::span<const float> logits) {
  const double best = logits[highest(logits)];
  const auto before = [&](TokenId a, TokenId b) { return logits[a] != logits[b] ? logits[a] > logits[b] : a < b; };
  const auto weight = [&](TokenId token) { return std::exp((logits[token] - best) / options_.temperature); };

  // Together, the tokens that this leaves out weigh less than a float32 can tell.
  const double floor = best - 32 * options_.temperature;
  std::vector<TokenId> candidates;
  for (TokenId token = 0; token < std::ssize(logits); ++token) {
    if (logits[token] >= floor) candidates.push_back(token);
  }
  if (options_.top_k > 0 && options_.top_k < std::ssize(candidates)) {
    std::ranges::partial_sort(candidates, candidates.begin() + options_.top_k, before);
    candidates.resize(options_.top_k);
  } else if (options_.top_p < 1) {
    std::ranges::sort(candidates, before);
  }
  std::vector<double> running;
  running.reserve(candidates.size());
  for (const TokenId token : candidates) running.push_back((running.empty() ? 0 : running.back()) + weight(token));
  const auto last = std::ranges::lower_bound(running, options_.top_p * running.back());
  const double point = static_cast<double>(random_() >> 11) * 0x1p-53 * *last;
  return candidates[std::upper_bound(running.begin(), last, point) - running.begin()];
}

}  // namespace kvpress::detail
