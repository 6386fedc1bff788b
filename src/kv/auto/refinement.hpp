#pragma once

#include <kvpress/press/fitting.hpp>

namespace kvpress::fitting {

/// Moves the keys and biases of `entries`, which have just had that `fit`, so that their attention comes closer to
/// `target`. `value_variance` ([heads, 1]) says what a wrong share of the attention counts for beside a wrong output.
void refine_keys(const AttentionTarget& target, const Fit& fit, PaddedEntries& entries,
                 const at::Tensor& value_variance, int64_t steps);

/// [heads, count]: the square of what the outputs would change by without each entry, once the others' values had made
/// up for it. This is Optimal Brain Surgeon (Hassibi and Stork, 1992). `values` are centred.
at::Tensor loss_without_each(const Fit& fit, const at::Tensor& values);

}  // namespace kvpress::fitting
