#pragma once

#include <kvpress/press/layer.hpp>

// What a step does in place of the observe() of a BatchedPress.
namespace kvpress::detail {

/// Whether all parts that the layer reaches already have a column for the scorer.
bool has_stored_scores(const Layer& layer, const Scorer& scorer);
/// As scoring::store_scores() for each, of which that is true.
void store_scores_together(std::span<const Layer> layers, const Scorer& scorer);

}  // namespace kvpress::detail
