#include "auto/head_stack.hpp"

namespace kvpress::fitting {

HeadStack::HeadStack(std::span<const Layer> alike, int64_t queries)
    : layers(alike),
      target(AttentionTarget::empty(heads(), queries, dim(), layer().device())),
      calibration(at::empty({heads(), 3, dim()}, target.queries.options())),
      value_mean(at::zeros({heads(), 1, dim()}, target.mass.options())),
      value_variance(at::ones({heads(), 1}, target.mass.options())) {}

int64_t HeadStack::entry_bytes(RowType type) const {
  return bytes_per_entry({type, dim()}, {type, dim()}, 1 + layer().column_count());
}

std::vector<std::span<const Layer>> runs_of_alike(std::span<const Layer> layers) {
  std::vector<std::span<const Layer>> runs;
  while (!layers.empty()) {
    const Layer& first = layers.front();
    const auto differs = [&](const Layer& other) {
      return other.shape() != first.shape() || other.device() != first.device() ||
             other.column_count() != first.column_count();
    };
    runs.emplace_back(layers.begin(), std::ranges::find_if(layers, differs));
    layers = layers.subspan(runs.back().size());
  }
  return runs;
}

}  // namespace kvpress::fitting
