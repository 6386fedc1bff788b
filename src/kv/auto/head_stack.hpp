#pragma once

#include <kvpress/press/fitting.hpp>

namespace kvpress::fitting {

/// Entries are fitted several times over, and each time to the same queries.
constexpr Caution repeated_fits{.of_biases = 1, .of_values = 0.15, .most_factor = 4};

/// Neighbouring layers that are alike, as one list of heads, so that a GPU fits them together. In the ids of its
/// entries, the heads count on from layer to layer.
struct HeadStack {
  /// With room for so many `queries` for each head.
  HeadStack(std::span<const Layer> alike, int64_t queries);

  int64_t heads() const { return std::ssize(layers) * layer().heads(); }
  int64_t dim() const { return layer().shape().head_dim; }
  const Layer& layer() const { return layers.front(); }
  /// The rows of [heads, ...] that belong to layers[index].
  at::Tensor of_layer(const at::Tensor& by_head, int64_t index) const {
    return by_head.narrow(0, index * layer().heads(), layer().heads());
  }

  /// Of one entry whose key and value have `type`, with its position, its bias and another press's columns.
  int64_t entry_bytes(RowType type) const;

  std::span<const Layer> layers;
  AttentionTarget target;
  at::Tensor calibration;
  at::Tensor value_mean;      ///< [heads, 1, dim]
  at::Tensor value_variance;  ///< [heads, 1], summed over the channels
};

/// `layers` cut into runs that can be stacked.
std::vector<std::span<const Layer>> runs_of_alike(std::span<const Layer> layers);

}  // namespace kvpress::fitting
