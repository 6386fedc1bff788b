#pragma once

#include <kvpress/press/layer.hpp>

// What a step does in place of the observe() of a BatchedPress.
namespace kvpress::detail {

/// Float32 [layers, heads], by a scorer that scores_any_sequence(). It changes nothing.
at::Tensor score_newest_together(std::span<const Layer> layers, const Scorer& scorer);
/// Whether all parts that the layer reaches already have a column for the scorer.
bool has_stored_scores(const Layer& layer, const Scorer& scorer);
/// As scoring::store_scores() for each, of which that is true.
void store_scores_together(std::span<const Layer> layers, const Scorer& scorer, const at::Tensor& scores);

}  // namespace kvpress::detail
