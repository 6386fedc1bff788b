#pragma once

#include <kvpress/press/layer_view.hpp>

// What the formulas of several scorers have in common.
namespace kvpress::scoring {

/// [dim, dim]: multiplying row vectors by it applies RoPE averaged over the next `count` positions.
at::Tensor mean_future_rotation(const LayerView& view, int64_t count);

/// [heads, group, queries, dim] before RoPE, without the sinks' queries unless there are no others.
at::Tensor typical_queries(const LayerView& view, int64_t sinks);

/// [heads, group, entries]: the `order`-norm of each value after the output projection.
at::Tensor projected_norms(const LayerView& view, int order);

/// `scores` with a mean of 0 and a variance of 1, taken over all of them.
at::Tensor standardized(const at::Tensor& scores);

}  // namespace kvpress::scoring
