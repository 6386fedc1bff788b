#include "ops/sampling.hpp"

#include <algorithm>
#include <cmath>
#include <vector>

#include "ops/cpu/kernels/kernels.hpp"

namespace kvpress::ops::reference {
namespace {

TokenId highest(std::span<const float> logits) { return static_cast<TokenId>(cpu::index_of_highest(logits)); }

TokenId drawn(std::span<const float> logits, const Draw& draw) {
  const double best = logits[highest(logits)];
  const auto before = [&](TokenId a, TokenId b) { return logits[a] != logits[b] ? logits[a] > logits[b] : a < b; };
  const auto weight = [&](TokenId token) { return std::exp((logits[token] - best) / draw.temperature); };

  // Together, the tokens that this leaves out weigh less than a float32 can tell.
  const double floor = best - 32 * draw.temperature;
  std::vector<TokenId> candidates;
  for (TokenId token = 0; token < std::ssize(logits); ++token) {
    if (logits[token] >= floor) candidates.push_back(token);
  }
  if (draw.top_k > 0 && draw.top_k < std::ssize(candidates)) {
    std::ranges::partial_sort(candidates, candidates.begin() + draw.top_k, before);
    candidates.resize(draw.top_k);
  } else if (draw.top_p < 1) {
    std::ranges::sort(candidates, before);
  }
  std::vector<double> running;
  running.reserve(candidates.size());
  for (const TokenId token : candidates) running.push_back((running.empty() ? 0 : running.back()) + weight(token));
  const auto last = std::ranges::lower_bound(running, draw.top_p * running.back());
  const double point = draw.point * *last;
  return candidates[std::upper_bound(running.begin(), last, point) - running.begin()];
}

}  // namespace

TokenId choose(std::span<const float> logits, const Draw& draw) {
  if (draw.forced) return *draw.forced;
  std::vector<float> penalised;
  if (!draw.penalised.empty()) {
    const auto penalty = static_cast<float>(draw.penalty);
    penalised.assign(logits.begin(), logits.end());
    for (const TokenId token : draw.penalised)
      penalised[token] = logits[token] > 0 ? logits[token] / penalty : logits[token] * penalty;
    logits = penalised;
  }
  return draw.temperature == 0 ? highest(logits) : drawn(logits, draw);
}

}  // namespace kvpress::ops::reference
