#include "model/experts.hpp"

#include <ATen/ATen.h>

#include <numeric>

namespace kvpress::detail {
namespace {

/// The pairs of a token and one of its experts, put in the order of the experts.
struct Assignments {
  std::vector<int64_t> counts;  ///< For each expert
  std::vector<int64_t> tokens;  ///< Of each pair, in the new order
  std::vector<int64_t> places;  ///< Of each pair in the new order, in the old
};

/// `picked` is [tokens, picks], on the CPU.
Assignments by_expert(const at::Tensor& picked, int64_t experts) {
  const std::span picks(picked.const_data_ptr<int64_t>(), picked.numel());
  Assignments result{std::vector<int64_t>(experts), std::vector<int64_t>(picks.size())};
  for (const int64_t expert : picks) ++result.counts[expert];
  std::vector<int64_t> next(experts);
  std::exclusive_scan(result.counts.begin(), result.counts.end(), next.begin(), int64_t{0});
  for (int64_t pair = 0; pair < std::ssize(picks); ++pair) {
    result.places.push_back(next[picks[pair]]++);
    result.tokens[result.places.back()] = pair / picked.size(1);
  }
  return result;
}

}  // namespace

at::Tensor mix_experts(const at::Tensor& input, const LayerWeights& layer, const ModelConfig& config) {
  const at::Tensor chances = ops::linear_into({}, input, {&layer.router, 1}).softmax(1, at::kFloat);
  auto [shares, picked] = chances.topk(config.experts.used, 1);
  if (config.experts.normalized) shares = shares / shares.sum(1, /*keepdim=*/true);
  const Assignments assignments = by_expert(picked.cpu().contiguous(), config.experts.count);
  const auto on_device = [&](const std::vector<int64_t>& list) { return upload(at::tensor(list), input.device()); };

  const at::Tensor inputs = input.index_select(0, on_device(assignments.tokens));  // [pairs, hidden]
  const at::Tensor outputs = at::empty_like(inputs);
  for (int64_t index = 0, first = 0; index < config.experts.count; first += assignments.counts[index++]) {
    const int64_t count = assignments.counts[index];
    if (count == 0) continue;
    const Mlp& expert = layer.experts[index];
    const at::Tensor gated =
        ops::gated_linear_into({}, {}, inputs.narrow(0, first, count), expert.gate, expert.up, config.activation);
    ops::linear_into(outputs.narrow(0, first, count), gated, {&expert.down, 1});
  }
  const at::Tensor by_token = outputs.index_select(0, on_device(assignments.places)).unflatten(0, shares.sizes());
  return by_token.mul_(shares.unsqueeze(2)).sum(1);
}

}  // namespace kvpress::detail
